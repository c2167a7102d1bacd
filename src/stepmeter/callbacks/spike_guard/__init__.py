"""`SpikeGuard`: keeps the batches behind a spike, skips its update, and rolls back."""
