"""Internal. Pure steps that keep a prompt's prefix stable; `pipeline` lists them in order."""
