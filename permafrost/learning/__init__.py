"""What a group's heads have in common, and what varies between them. It does no I/O."""
