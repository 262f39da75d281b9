"""The operator's npm registries and their logins, from npm's own configuration on the worker."""

import base64
import os
import re
from contextlib import suppress

from httpx2 import URL, InvalidURL

from toolcell_runtime.home import expand_home
from toolcell_workers.network.indexes import Index, bare

_PREFIX = "npm_config_"
_SETTING = re.compile(r"""(?m)^[ \t]*([^\s=;#]+)[ \t]*=[ \t]*(?:"(.*)"|'(.*)'|([^;#\n]*))""")
_VARIABLE = re.compile(r"\$\{([^${}?]+)\??\}")


def find_registry(package: str, default: str) -> Index:
    """A scope's own registry, if it has one. Raises ValueError if the configuration is broken."""
    settings = _read_settings()
    given = settings.get(f"{package.partition('/')[0]}:registry") or settings.get("registry") or default
    try:
        url = URL(given)
    except InvalidURL:
        raise ValueError("not a URL") from None
    if url.scheme not in ("http", "https"):
        raise ValueError("not a URL")
    # A login is kept under the registry's address, or under any shorter path of it.
    address = str(bare(url)).partition("//")[2]
    while address := address.rpartition("/")[0]:
        for key in (f"//{address}/:", f"//{address}:"):
            if token := settings.get(f"{key}_authToken"):
                return Index(bare(url), None, set(), token)
            if pair := settings.get(f"{key}_auth"):
                user, _, password = _decode(pair).partition(":")
                return Index(bare(url), (user, password), set())
            if password := settings.get(f"{key}_password", ""):
                return Index(bare(url), (settings.get(f"{key}username", ""), _decode(password)), set())
    return Index(bare(url), (url.username, url.password) if url.userinfo else None, set())


def _read_settings() -> dict[str, str]:
    """The variables override the user's file, and that the global one. No project's file counts."""
    variables = {}
    for name, value in os.environ.items():
        if name.lower().startswith(_PREFIX) and value:
            key = name[len(_PREFIX) :]
            variables[key if key.startswith("//") else key.lower()] = value
    settings: dict[str, str] = {}
    for path in filter(None, [variables.get("globalconfig"), variables.get("userconfig", "~/.npmrc")]):
        with suppress(FileNotFoundError):
            text = expand_home(path).read_text(encoding="utf-8-sig")
            settings |= {
                _expand(key): _expand("".join(value).strip()) for key, *value in _SETTING.findall(text)
            }
    return settings | variables


def _expand(text: str) -> str:
    return _VARIABLE.sub(lambda variable: os.environ.get(variable[1], ""), text)


def _decode(text: str) -> str:
    return base64.b64decode(text + "==").decode()
