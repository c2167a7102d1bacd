"""Messages about a run, for when nobody is watching it."""
