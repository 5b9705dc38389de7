"""Internal. What outlives a restart, on SQLite or PostgreSQL."""
