"""Records each step, and carries out what callbacks request between steps."""
