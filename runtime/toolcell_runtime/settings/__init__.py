"""The operator's settings, from `TOOLCELL_*` variables or `toolcell.toml`."""

from toolcell_runtime.settings.loading import load_settings, parse_file
from toolcell_runtime.settings.schema import SCOPES, Ceiling, Settings, Size, TokenScope

__all__ = ["SCOPES", "Ceiling", "Settings", "Size", "TokenScope", "load_settings", "parse_file"]
