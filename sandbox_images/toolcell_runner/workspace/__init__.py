"""The sandbox's half of the workspace sync. It runs in the supervisor."""

from toolcell_runner.workspace.folder import Workspace

__all__ = ["Workspace"]
