"""The Python interface. The logic is in the `Async*` classes, and `blocking` gives it its usual face."""
