"""The live view of a run from another shell."""
