"""Checks that a resumed run matches an uninterrupted one, and reports what it finds."""
