"""Internal. An offline DeepSeek, and synthetic traffic to send to it."""
