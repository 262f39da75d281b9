"""An agent in a TOML file: its keys, reading it, agreeing to what it asks for, and loading its tools."""
