"""What a run records, and the running totals of it. Nothing here needs torch."""
