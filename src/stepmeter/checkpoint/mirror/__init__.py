"""Keeps a copy of the run off the machine, and brings it back."""
