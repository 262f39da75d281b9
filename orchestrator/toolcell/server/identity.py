"""Telling a caller who it is."""

from pydantic import BaseModel

from toolcell.server.routing import new_router
from toolcell.server.scopes import caller
from toolcell_runtime.settings import TokenScope

router = new_router("status")


class Identity(BaseModel):
    tenant: str
    name: str | None
    scopes: tuple[TokenScope, ...]


@router.get("/me")
async def read_identity() -> Identity:
    """The token's tenant and scopes, and the name that its decisions record, if it has one."""
    return Identity.model_validate(caller(), from_attributes=True)
