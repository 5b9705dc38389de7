"""Internal. Offline providers, and synthetic traffic to send to them."""
