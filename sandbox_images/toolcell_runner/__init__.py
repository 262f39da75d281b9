"""The program inside a sandbox. It may import the standard library and pydantic, nothing else."""
