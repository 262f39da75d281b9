"""Pid 1 of a sandbox. It holds the only privileges, runs no tool code and uses only the standard library."""
