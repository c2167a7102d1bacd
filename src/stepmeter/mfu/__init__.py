"""Model FLOPs utilisation: how many FLOPs a step does, and what share of the peak that is."""
