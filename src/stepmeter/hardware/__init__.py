"""GPU telemetry, peak FLOP/s and memory."""
