"""Model FLOPs utilization: how many FLOPs a step does, and what fraction of the peak that is."""
