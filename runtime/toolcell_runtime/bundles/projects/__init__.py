"""Reads what a Python project says about itself: where its code is, and what it depends on."""
