"""A session's Python kernel: one process that runs every cell, and saves and restores its variables."""
