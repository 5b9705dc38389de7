"""What people are told without asking: which notices are due, and who has had each."""
