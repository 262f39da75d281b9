"""Errors as responses: each has a status, and one sentence for a person."""

import logging
from collections.abc import Mapping
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from toolcell.client.session_files import NotSavedError
from toolcell.server.scopes import ScopeError
from toolcell_proto.errors import (
    BusyError,
    KeyClashError,
    NotFoundError,
    QuotaError,
    ToolcellError,
    UsageError,
)

log = logging.getLogger(__name__)

_SHOWN_FAULTS = 5
_MEANINGS = {
    400: "The request cannot work, for the reason given.",
    401: "The token is missing or unknown.",
    403: "The token lacks the `missing_scopes`, or the tenant has used up a quota, such as its bytes held.",
    404: "The tenant has no such job, session, toolset, workspace or file.",
    409: "The Idempotency-Key has been used for a different request, or a session's files cannot be stored.",
    422: "A parameter or the body does not fit the schema.",
    429: "The tenant has too many open requests, jobs or calls, or Redis is nearly full. Try again.",
    503: "Redis, Docker, the store or a role is missing or broken.",
}


class Problem(BaseModel):
    detail: str


DOCUMENTED: dict[int | str, dict[str, Any]] = {
    status: {
        "description": meaning,
        # Explicit, or OpenAPI would give the errors of a download or a stream that route's media type.
        "content": {"application/json": {"schema": Problem.model_json_schema()}},
    }
    for status, meaning in _MEANINGS.items()
}
DOCUMENTED[429]["headers"] = {
    "Retry-After": {"description": "Seconds to wait before trying again.", "schema": {"type": "integer"}}
}
DOCUMENTED[413] = {"description": "The body is over the limit."}


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    retry = {"Retry-After": "1"} if status == 429 else {}
    return JSONResponse({"detail": detail}, status, {**retry, **(headers or {})})


def refuse_scope(error: ScopeError) -> JSONResponse:
    return JSONResponse({"detail": str(error), "missing_scopes": error.missing}, 403)


def is_operator(request: Request) -> bool:
    """Only the server's own tenant is told the names, addresses and paths of the machines behind it."""
    return bool(request.scope["tenant"] == request.app.state.client.services.settings.tenant)


def describe_error(request: Request, error: ToolcellError) -> tuple[int, str]:
    """The status, and what this tenant may be told."""
    if isinstance(error, UsageError):
        status = 404 if isinstance(error, NotFoundError) else 409 if isinstance(error, KeyClashError) else 400
        return status, str(error)
    if isinstance(error, BusyError | QuotaError):
        return 429 if isinstance(error, BusyError) else 403, str(error)
    if isinstance(error, NotSavedError):
        return 409, str(error)
    log.warning("%s", error)
    unnamed = f"{_MEANINGS[503]} Try again later. The server's log has the cause."
    return 503, str(error) if is_operator(request) else unnamed


async def explain_error(request: Request, error: ToolcellError) -> JSONResponse:
    return refuse_scope(error) if isinstance(error, ScopeError) else problem(*describe_error(request, error))


async def explain_invalid_request(_: Request, error: RequestValidationError) -> JSONResponse:
    if isinstance(error.body, bytes):
        return problem(422, "Send the body as JSON, with `Content-Type: application/json`.")
    faults = (
        f"{'.'.join(map(str, fault['loc']))[:200]}: {fault['msg']}."
        for fault in error.errors()[:_SHOWN_FAULTS]
    )
    return problem(422, " ".join(faults))
