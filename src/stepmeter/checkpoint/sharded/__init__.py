"""Saves of a sharded model, in which each rank writes its own part in the background."""
