"""Internal. The `permafrost` command."""
