"""The run's side of `stepmeter control`."""
