"""The helpers with which `GpuMonitor` finds how long the GPU is idle, and why."""
