"""A job's trace, derived from its events."""
