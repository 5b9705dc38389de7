"""Internal. Settings: what they are, and how a file, variables and flags give them."""
