"""Gives an unchanged script a `Monitor`, and resumes it by itself."""
