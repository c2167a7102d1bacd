"""Saving and resuming, alike in every trainer."""
