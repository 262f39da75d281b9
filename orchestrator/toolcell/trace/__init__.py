"""A job's trace, derived from its events."""

from toolcell.trace.link import trace_url
from toolcell.trace.spans import job_spans, whole_trace

__all__ = ["job_spans", "trace_url", "whole_trace"]
