"""What an idempotency key was used for, so that it is never taken for a different request."""

import hashlib
import json
import os
from contextlib import suppress
from typing import Any, NamedTuple, Self

from toolcell_proto.calls import Call
from toolcell_proto.errors import KeyClashError
from toolcell_proto.jobs import AgentSpec, JobSpec
from toolcell_proto.tools import McpServer, Origin, ToolsetSpec
from toolcell_runtime.home import expand_home

_THIS_PROGRAM = os.urandom(10).hex()


class KeyUse(NamedTuple):
    """A direct call's claim on a key. `idempotency.lua` compares it with the earlier ones."""

    key: str
    """A digest of the tenant, the tool's name and the key."""
    subject: str
    """How a refusal begins."""
    request: dict[str, str]
    """A digest of each part."""
    name: str
    """The toolset's, as are the fields below."""
    code: str
    path: str | None
    loader: str | None

    @classmethod
    def of(cls, key: str, call: Call, toolset: ToolsetSpec) -> Self:
        arguments = call.arguments.strip() or "{}"
        with suppress(ValueError, RecursionError):  # Spacing and order are no part of a request.
            arguments = json.loads(arguments)
        request = {"arguments": arguments, "context": call.context, "workspace": call.workspace_id}
        origin = toolset.origin
        return cls(
            key=call.id,
            subject=f"The key {key!r} has been used for a call of {call.tool.name}",
            request={part: digest(value) for part, value in request.items()},
            name=toolset.source.name,
            code=_code_digest(toolset),
            path=origin.path if origin else None,
            loader=origin.loader if origin else None,
        )

    def apply_to(self, call: Call) -> Call:
        """The call under an id of its own, so that no other request with this key can take its result."""
        id = digest([self.key, self.code, self.request])
        return call.model_copy(update={"id": id, "idempotency_key": self.key})


def origin_of(place: str | os.PathLike[str] | McpServer) -> Origin:
    if isinstance(place, McpServer):
        return Origin(
            path=digest(place.model_dump_json(include={"command", "permissions"})), loader=_THIS_PROGRAM
        )
    # Links are not followed, so that `current/tools.py` is one toolset through every release.
    path = expand_home(place)
    loader = _THIS_PROGRAM if path.is_absolute() else digest(os.getcwd())  # noqa: PTH109
    return Origin(path=digest(os.path.abspath(path)), loader=loader)  # noqa: PTH100


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def check_same_request(earlier: JobSpec, repeat: JobSpec) -> None:
    """Raises KeyClashError unless a job is the one that has used its key."""
    before, now = _request_of(earlier), _request_of(repeat)
    parts = [part for part in before if before[part] != now[part]]
    if earlier.files_digest is not None:  # Format 1 recorded neither the files nor where toolsets came from.
        parts += ["files"] * (earlier.files_digest != repeat.files_digest)
        parts += ["toolsets"] * any(
            not _has_a_version(repeat, toolset) for toolset in earlier.agent.all_toolsets
        )
    if parts:
        job = f"job {earlier.id}, which differs in its {' and '.join(parts)}"
        clash = KeyClashError(
            f"The key {repeat.key!r} has been used for {job}. If this is a different request, give it "
            "another key."
        )
        clash.earlier = job
        raise clash


def _request_of(job: JobSpec) -> dict[str, Any]:
    return {
        **job.model_dump(mode="json", include={"prompt", "context", "metadata", "group", "after"}),
        "images": job.prompt_parts,
        "history": job.history_digest,
        **_parts_of(job.agent),
        **job.first_limits,
    }


def _parts_of(agent: AgentSpec) -> dict[str, Any]:
    return {
        **agent.model_dump(mode="json", exclude={"toolsets", "agents"}),
        "tools": sorted(tool.name for toolset in agent.toolsets for tool in toolset.tools),
        "sessions": sorted(filter(None, (toolset.session_id for toolset in agent.toolsets))),
        "sub-agents": {each.name: (each.description, _parts_of(each.agent)) for each in agent.agents},
    }


def _has_a_version(job: JobSpec, toolset: ToolsetSpec) -> bool:
    """Whether the job has this toolset, perhaps edited or moved."""
    return any(
        _code_digest(other) == _code_digest(toolset)
        or (other.origin and toolset.origin and other.origin.path == toolset.origin.path)
        for other in job.agent.all_toolsets
    )


def _code_digest(toolset: ToolsetSpec) -> str:
    return digest(toolset.source.model_dump_json(include={"bundle": True, "mcp": {"command", "permissions"}}))
