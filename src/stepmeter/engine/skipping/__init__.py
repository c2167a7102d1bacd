"""Leaves an update out, for `NanGuard` and `SpikeGuard` alike."""
