"""Internal. Which conversation a request belongs to, what it has pinned, and why it missed."""
