"""Internal. Keeping the provider's cache warm: coalescing cold starts, and replaying idle heads."""
