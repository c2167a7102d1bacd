"""`ProgressBar`, and its forms for a terminal, a notebook and a job log."""
