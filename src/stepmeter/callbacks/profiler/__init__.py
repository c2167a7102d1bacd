"""Captures a few steps with torch.profiler."""
