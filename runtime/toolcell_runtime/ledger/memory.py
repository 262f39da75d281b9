"""What work needs of an engine's memory, and what the ledger gives it. lua/memory.lua decides."""

from typing import NamedTuple, Self

from toolcell_proto.calls import Call, Load
from toolcell_proto.limits import CODE_TOOLS_BYTES, MB
from toolcell_proto.message import Message
from toolcell_proto.tools import ToolsetSource, ToolSpec

HEADROOM_BYTES = 128 * MB
"""For a sandbox's supervisor, its bundle, and what the kernel spends on it."""
SHARED_MEMORY_BYTES = 64 * MB
LEAST_MEMORY_BYTES = 128 * MB
"""A default `memory` is lowered no further than this."""
PLAIN_TOOL = ToolSpec.model_construct(name="plain")
"""It has the default limits, with which a toolset is loaded."""


def sandbox_bytes(memory_bytes: int, disk_bytes: int, has_workspace: bool) -> int:
    """What a sandbox's limits come to."""
    return HEADROOM_BYTES + memory_bytes + _file_bytes(disk_bytes, has_workspace)


def _file_bytes(disk_bytes: int, has_workspace: bool) -> int:
    return disk_bytes * (2 if has_workspace else 1) + SHARED_MEMORY_BYTES


class Footprint(NamedTuple):
    """A sandbox's hard limit, in parts. Files count because they are in tmpfs.

    A limit that was chosen is given in full. Of one that was left at its default, a worker gives no more than
    its share, so that defaults suit a small machine.
    """

    fixed_bytes: int
    default_memory_bytes: int
    default_file_bytes: int
    needs_check: bool = False
    """It has chosen a limit, so it may hold back no other work until a worker has found it to be allowed."""
    callees: tuple[tuple[int, int, int], ...] = ()
    """The first three fields of each tool that its toolset's cells can call."""
    is_parent: bool = False

    @classmethod
    def of(cls, work: Call | Load) -> Self:
        tool = work.tool if isinstance(work, Call) else PLAIN_TOOL
        has_workspace = work.manifest if isinstance(work, Load) else tool.permissions.filesystem
        own = cls._of_tool(tool, work.toolset, bool(has_workspace))
        if not (isinstance(work, Call) and (callees := work.callees)):
            return own
        sizes = {
            cls._of_tool(
                each.tool, callees.toolsets[each.toolset].source, bool(each.tool.permissions.filesystem)
            )[:3]
            for each in callees.tools.values()
        }
        return own._replace(callees=tuple(sorted(sizes)), is_parent=work.is_parent)

    @classmethod
    def _of_tool(cls, tool: ToolSpec, toolset: ToolsetSource, has_workspace: bool) -> Self:
        others = (CODE_TOOLS_BYTES,) if toolset.name == "code" else ()
        is_default_memory = tool.memory_bytes in (PLAIN_TOOL.memory_bytes, *others)
        is_default_disk = tool.disk_bytes in (PLAIN_TOOL.disk_bytes, *others)
        memory = tool.memory_bytes - LEAST_MEMORY_BYTES if is_default_memory else 0
        files = _file_bytes(tool.disk_bytes if is_default_disk else 0, has_workspace)
        fixed = sandbox_bytes(tool.memory_bytes, tool.disk_bytes, has_workspace) - memory - files
        needs_check = fixed > HEADROOM_BYTES + LEAST_MEMORY_BYTES
        return cls(fixed, memory, files, needs_check)

    def encode(self) -> str:
        callees = "".join(f" callee {fixed} {memory} {files}" for fixed, memory, files in self.callees)
        flags = " unchecked" * self.needs_check + " parent" * self.is_parent
        return " ".join(map(str, self[:3])) + flags + callees


class Allotment(Message):
    """The memory that the ledger has set aside for one attempt."""

    total_bytes: int
    """The most that its sandbox may take. Zero if it may have no sandbox."""
    largest_budget_bytes: int | None = None
    """Set if no worker of its queue could ever hold it."""
    is_restated: bool = False
    """A worker has changed its footprint since it was submitted."""
    is_whole_budget: bool = False

    def fit(self, tool: ToolSpec) -> ToolSpec:
        """Lower its limits to what could be reached within the total. Only defaults are ever that high."""
        room_bytes = self.total_bytes - HEADROOM_BYTES
        disk_room_bytes = room_bytes - min(tool.memory_bytes, LEAST_MEMORY_BYTES)
        if not self.total_bytes or (tool.memory_bytes <= room_bytes and tool.disk_bytes <= disk_room_bytes):
            return tool
        lowered = {
            "memory_bytes": min(tool.memory_bytes, room_bytes),
            "disk_bytes": max(MB, min(tool.disk_bytes, disk_room_bytes)),
        }
        return tool.model_copy(update=lowered)


class Shortfall(NamedTuple):
    """What an engine's workers should free of the memory that is idle."""

    size_bytes: int = 0
    is_urgent: bool = False
    """Even a session that would lose something by it should give up its sandbox."""
    waiting_session: str = ""
    """The session whose call waits for the room, and so must stay."""
