"""Traces, metrics and logs, configured by the standard `OTEL_*` variables."""

from toolcell_proto.telemetry.caller import caller_context
from toolcell_proto.telemetry.conventions import as_content, tool_span
from toolcell_proto.telemetry.logs import configure_logging, log_context
from toolcell_proto.telemetry.recorder import Telemetry

__all__ = ["Telemetry", "as_content", "caller_context", "configure_logging", "log_context", "tool_span"]
