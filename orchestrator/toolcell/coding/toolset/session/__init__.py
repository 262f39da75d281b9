"""The tools that only a session has, other than those of its kernel."""
