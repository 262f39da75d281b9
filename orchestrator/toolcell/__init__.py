"""Run an AI model's tool calls in Docker sandboxes, from a queue, with one trace per job.

Each name is imported on first use, so that the command line and `toolcell.formats` start with no library.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from toolcell.agent import Agent as Agent
    from toolcell.agent import hosted_tool as hosted_tool
    from toolcell.client.blocking import Client as Client
    from toolcell.client.blocking import Job as Job
    from toolcell.client.blocking import Session as Session
    from toolcell.client.blocking import Toolset as Toolset
    from toolcell.client.caller_tools import caller_tool as caller_tool
    from toolcell.client.client import AsyncClient as AsyncClient
    from toolcell.client.job import AsyncJob as AsyncJob
    from toolcell.client.session import AsyncSession as AsyncSession
    from toolcell.client.toolset import AsyncToolset as AsyncToolset
    from toolcell.coding import code_tools as code_tools
    from toolcell.models.local import TextCalls as TextCalls
    from toolcell.models.script import ScriptedModel as ScriptedModel
    from toolcell_proto.calls import CallResult as CallResult
    from toolcell_proto.errors import BusyError as BusyError
    from toolcell_proto.errors import KeyClashError as KeyClashError
    from toolcell_proto.errors import LoadError as LoadError
    from toolcell_proto.errors import NotFoundError as NotFoundError
    from toolcell_proto.errors import QuotaError as QuotaError
    from toolcell_proto.errors import ToolcellError as ToolcellError
    from toolcell_proto.errors import UnavailableError as UnavailableError
    from toolcell_proto.errors import UsageError as UsageError
    from toolcell_proto.jobs import JobResult as JobResult
    from toolcell_runner.authoring import Image as Image
    from toolcell_runner.authoring import Permissions as Permissions
    from toolcell_runner.authoring import ToolContext as ToolContext
    from toolcell_runner.authoring import ToolFailure as ToolFailure
    from toolcell_runner.authoring import tool as tool

_EXPORTS = {
    "toolcell.agent": ("Agent", "hosted_tool"),
    "toolcell.client.blocking": ("Client", "Job", "Session", "Toolset"),
    "toolcell.client.caller_tools": ("caller_tool",),
    "toolcell.client.client": ("AsyncClient",),
    "toolcell.client.job": ("AsyncJob",),
    "toolcell.client.session": ("AsyncSession",),
    "toolcell.client.toolset": ("AsyncToolset",),
    "toolcell.coding": ("code_tools",),
    "toolcell.models.local": ("TextCalls",),
    "toolcell.models.script": ("ScriptedModel",),
    "toolcell_proto.calls": ("CallResult",),
    "toolcell_proto.errors": (
        "BusyError",
        "KeyClashError",
        "LoadError",
        "NotFoundError",
        "QuotaError",
        "ToolcellError",
        "UnavailableError",
        "UsageError",
    ),
    "toolcell_proto.jobs": ("JobResult",),
    "toolcell_runner.authoring": ("Image", "Permissions", "ToolContext", "ToolFailure", "tool"),
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'toolcell' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)
