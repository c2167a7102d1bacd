"""`NanGuard`, and its search for the layer at fault."""
