"""Summaries, verdicts and comparisons, computed from a run's records."""
