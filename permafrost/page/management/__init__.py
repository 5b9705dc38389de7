"""The views in which keys, people and budgets are managed, and the audit is read."""
