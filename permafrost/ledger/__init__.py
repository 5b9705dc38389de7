"""Internal. Token counts, their prices and their totals."""
