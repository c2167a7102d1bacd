"""`RunLog`, and the facts that it records about a run."""
