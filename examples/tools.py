"""Tools to try the command line with: toolcell call examples/tools.py sum_numbers '{"a": 15, "b": 27}'"""

from toolcell import tool


@tool
def sum_numbers(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b
