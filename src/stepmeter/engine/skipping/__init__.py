"""Skips a weight update, for both `NanGuard` and `SpikeGuard`."""
