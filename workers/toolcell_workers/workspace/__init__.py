"""The worker's half of the workspace sync: from the store into a sandbox, and the changes back."""

from toolcell_workers.workspace.live import LiveMirror
from toolcell_workers.workspace.mirror import Collected, WorkspaceMirror
from toolcell_workers.workspace.session import SessionWorkspace

__all__ = ["Collected", "LiveMirror", "SessionWorkspace", "WorkspaceMirror"]
