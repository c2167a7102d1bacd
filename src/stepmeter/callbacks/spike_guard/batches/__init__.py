"""Keeps the latest batches, and saves those behind a spike with their samples' losses."""
