"""Detection metrics and their plots."""
