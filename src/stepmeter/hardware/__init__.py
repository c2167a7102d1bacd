"""GPU telemetry, peak rates and memory."""
