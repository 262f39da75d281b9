"""The agent loop. `machine` and `verdict` decide, with no I/O, and `step` does what they say."""
