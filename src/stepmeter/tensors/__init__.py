"""Per-layer statistics and the tensor log."""
