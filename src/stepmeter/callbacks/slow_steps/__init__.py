"""Finds the steps that are far slower than usual, and the cause and line of each."""
