"""The format of a run's copy in object storage, and how to read it without torch."""
