"""Which token belongs to whom, as the settings say now."""

import asyncio
import hashlib
import logging
import os
import re
import secrets
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from toolcell.server.scopes import Caller
from toolcell_proto.errors import UsageError
from toolcell_runtime.settings import SCOPES, Settings, load_settings

log = logging.getLogger(__name__)

_TOKEN = re.compile(r"[!-~]{16,512}")
_RELOAD_SECONDS = 0.5


class Tokens:
    def __init__(self, by_tenant: Mapping[str, str]) -> None:
        # By digest, so that the time of a look-up says nothing about any token.
        self.callers: dict[bytes, Caller] = {}
        for tenant, token in by_tenant.items():
            self.add(token, Caller(tenant))

    def add(self, token: str, caller: Caller) -> None:
        owner = caller.name or caller.tenant
        if not _TOKEN.fullmatch(token):
            raise UsageError(
                f"The API token of {owner!r} must be 16 to 512 ASCII characters, with no space. "
                "`openssl rand -hex 24` makes one."
            )
        if (other := self.callers.setdefault(_digest(token), caller)) is not caller:
            raise UsageError(
                f"{other.name or other.tenant!r} and {owner!r} have the same API token. Give each its own."
            )

    def find(self, token: str) -> Caller | None:
        return self.callers.get(_digest(token))

    def replace(self, new: "Tokens") -> None:
        """A token that is gone, or whose tenant, name or scopes have changed, is revoked."""
        callers = dict(new.callers)
        for digest, caller in self.callers.items():
            if callers.get(digest) == caller:
                callers[digest] = caller
            else:
                caller.revoke()
        self.callers = callers


def load_tokens(settings: Settings) -> tuple[Tokens, Path | None]:
    """The operator's tokens. If there are none, one that is kept in a file, and that file."""
    if settings.api_tokens or settings.named_tokens:
        tokens = Tokens({tenant: token.get_secret_value() for tenant, token in settings.api_tokens.items()})
        for name, named in settings.named_tokens.items():
            # Nobody should approve what they cannot read.
            given = {*named.scopes, "read"} if "approve" in named.scopes else named.scopes
            scopes = tuple(scope for scope in SCOPES if scope in given)
            tokens.add(named.token.get_secret_value(), Caller(named.tenant or settings.tenant, name, scopes))
        return tokens, None
    path = settings.folder("api") / "token"
    if not path.exists():
        # Linked into place when whole, so that servers which start together agree on one.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary, suppress(FileExistsError):
            print(secrets.token_hex(24), file=temporary, flush=True)
            os.link(temporary.name, path)
    try:
        return Tokens({settings.tenant: path.read_text("utf-8-sig", "replace").strip()}), path
    except UsageError as error:
        raise UsageError(f"{error} Or delete {path} to get a new one.") from None


async def keep_current(tokens: Tokens) -> None:
    """Follow the settings. A reading counts once the next agrees, since a file may be half written."""
    last: Mapping[bytes, Caller] | None = None
    complaint = ""
    while True:
        await asyncio.sleep(_RELOAD_SECONDS)
        try:
            new, _ = await asyncio.to_thread(lambda: load_tokens(load_settings()))
        except (UsageError, OSError) as error:
            if complaint != str(error):
                log.warning("The tokens stay as they were, so none is revoked. %s", error)
            last, complaint = None, str(error)
            continue
        if new.callers == last != tokens.callers:
            tokens.replace(new)
            log.info("The tokens have changed. There are now %d.", len(new.callers))
        last, complaint = new.callers, ""


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
