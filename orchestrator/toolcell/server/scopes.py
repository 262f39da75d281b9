"""Who a request is from, and which scopes it needs.

Every request is judged here before it is routed, so no route can forget to ask. One that is not listed needs
`read` if it is a GET, and otherwise every scope.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field

from pydantic import BaseModel
from starlette.routing import compile_path

from toolcell_proto.errors import ToolcellError
from toolcell_runtime.settings import SCOPES, TokenScope

NEEDS: dict[str, tuple[TokenScope, ...]] = {
    "GET /v1/me": (),
    "GET /openapi.json": (),
    "POST /v1/jobs": ("submit",),
    "POST /v1/jobs/{job_id}/cancel": ("read", "submit"),  # It answers with the job, whoever submitted that.
    "POST /v1/jobs/{job_id}/calls/{call_id}/approve": ("approve",),
    "POST /v1/jobs/{job_id}/calls/{call_id}/deny": ("approve",),
    "POST /v1/jobs/{job_id}/calls/{call_id}/answer": ("read", "submit"),
    # Whoever writes a tool chooses its secrets, and whether it asks for approval at all.
    "POST /v1/toolsets": ("submit", "approve"),
    "POST /v1/toolsets/{toolset_id}/calls": ("submit",),
    "POST /v1/workspaces": ("submit",),
    "PUT /v1/workspaces/{workspace_id}/files/{path:path}": ("submit",),
    "DELETE /v1/workspaces/{workspace_id}/files/{path:path}": ("submit",),
    "POST /v1/sessions": ("submit",),
    "DELETE /v1/sessions/{session_id}": ("submit",),
    "POST /v1/sessions/{session_id}/fork": ("submit",),
    "POST /v1/sessions/{session_id}/python": ("submit",),
    "POST /v1/sessions/{session_id}/python/stream": ("submit",),
    "POST /v1/sessions/{session_id}/shell": ("submit",),
    "POST /v1/sessions/{session_id}/shell/stream": ("submit",),
}
_PATTERNS = [(route.split()[0], compile_path(route.split()[1])[0], scopes) for route, scopes in NEEDS.items()]


class ScopeError(ToolcellError):
    def __init__(self, name: str | None, missing: list[TokenScope], purpose: str) -> None:
        scopes = f"scope{'s' * (len(missing) > 1)} {' and '.join(f'`{scope}`' for scope in missing)}"
        super().__init__(f"The token {name!r} lacks the {scopes}, which {purpose} needs.")
        self.missing = missing


@dataclass
class Caller:
    """The holder of one token."""

    tenant: str
    name: str | None = None
    scopes: tuple[TokenScope, ...] = SCOPES
    is_revoked: bool = field(default=False, compare=False)
    streams: set[Callable[[], None]] = field(default_factory=set, compare=False)
    """Each ends one of its open event streams."""

    @property
    def label(self) -> str:
        """What a decision records."""
        return self.name or f"tenant {self.tenant!r} over HTTP"

    def require(self, scopes: Iterable[TokenScope], purpose: str) -> None:
        if missing := [scope for scope in scopes if scope not in self.scopes]:
            raise ScopeError(self.name, missing, purpose)

    def revoke(self) -> None:
        self.is_revoked = True
        for end in list(self.streams):
            end()


current_caller: ContextVar[Caller] = ContextVar("current_caller")


def caller() -> Caller:
    return current_caller.get()


def needed_for(method: str, path: str) -> tuple[TokenScope, ...]:
    method = "GET" if method == "HEAD" else method
    listed = (scopes for each, pattern, scopes in _PATTERNS if each == method and pattern.fullmatch(path))
    return next(listed, ("read",) if method == "GET" else SCOPES)


def check_body(body: BaseModel) -> None:
    """Some fields do more than their route does. Every body is checked, and every body within one."""
    if not (holder := current_caller.get(None)):
        return
    if "allow" in getattr(body, "approval", {}).values():
        holder.require(["approve"], 'an "allow" in `approval`')
    if getattr(body, "approved", False):
        holder.require(["approve"], "`approved`")
    if getattr(body, "after", None):
        holder.require(["read"], "continuing a job with `after`")
