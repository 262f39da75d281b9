"""The operator's package indexes and their logins. uv is asked, so that images use the same ones."""

import os
import re
import subprocess
import sys
from functools import cache
from typing import NamedTuple

from httpx2 import URL
from requests.utils import get_netrc_auth
from uv import find_uv_bin

_UV_SECONDS = 30
_NAME_AND_URL = re.compile(r'IndexName\(\s*"([^"]+)".*?given: Some\(\s*"([^"]+)"', re.DOTALL)


class Index(NamedTuple):
    url: URL
    """It ends with a slash, and holds no login."""
    login: tuple[str, str] | None


@cache
def find_indexes() -> tuple[Index, ...]:
    """In the order in which uv searches them. Raises SubprocessError if uv's configuration is broken."""
    urls = re.findall(r"(?m)^--(?:extra-)?index-url (\S+)", _ask_uv("--emit-index-url"))
    names = {_bare(URL(url)): name for name, url in _NAME_AND_URL.findall(_ask_uv("--show-settings"))}
    default_last = map(URL, [*urls[1:], *urls[:1]])
    return tuple(Index(_bare(url), _find_login(url, names.get(_bare(url)))) for url in default_last)


def _ask_uv(option: str) -> str:
    command = [find_uv_bin(), "pip", "compile", "-", "--offline", "--no-header", "--color=never", option]
    return subprocess.run(
        [*command, f"--python={sys.executable}"],
        cwd="/",  # The user's and the system's uv.toml count, and not that of some project around us.
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
        timeout=_UV_SECONDS,
    ).stdout


def _bare(url: URL) -> URL:
    return URL(str(url.copy_with(userinfo=b"")).rstrip("/") + "/")


def _find_login(url: URL, name: str | None) -> tuple[str, str] | None:
    if name:
        prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', name.upper())}"
        login = os.environ.get(f"{prefix}_USERNAME", ""), os.environ.get(f"{prefix}_PASSWORD", "")
        if any(login):
            return login
    return (url.username, url.password) if url.userinfo else get_netrc_auth(str(url))
