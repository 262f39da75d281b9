"""The operator's package indexes and their logins. uv is asked, so that images use the same ones."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from httpx2 import URL
from requests.utils import get_netrc_auth
from uv import find_uv_bin

_UV_SECONDS = 30
_INDEX_SETTINGS = re.compile(r"\bIndex \{(.*?ignore_error_codes: (?:None|Some\(.*?\]))", re.DOTALL)
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
_PYTORCH_HOST = "download.pytorch.org"  # It answers 403 for a project that it lacks, and uv knows that.


class Index(NamedTuple):
    url: URL
    """It ends with a slash, and holds no login."""
    login: tuple[str, str] | None
    ignored_statuses: set[int]
    """Errors that mean, as 404 does, that the next index is to be asked."""
    token: str | None = None
    """A bearer token, in place of a login."""


@cache
def find_indexes() -> tuple[Index, ...]:
    """In the order in which uv searches them. Raises SubprocessError if uv's configuration is broken."""
    given = re.findall(r"(?m)^--(?:extra-)?index-url (.+)", _ask_uv("--emit-index-url"))
    settings = _INDEX_SETTINGS.findall(_ask_uv("--show-settings"))
    return tuple(_read_index(each, settings) for each in [*given[1:], *given[:1]])


def _read_index(given: str, all_settings: list[str]) -> Index:
    """uv shows its settings only as Rust's debug text. The default index may have none."""
    quoted = json.dumps(_LOGIN.sub("", given), ensure_ascii=False)  # The settings hide a password.
    settings = next((each for each in all_settings if quoted in _LOGIN.sub("", each)), "")
    if "://" not in given:  # A folder, whose path uv has made absolute.
        path = re.search(r'path: "([^"]+)"', settings)
        given = f"file://{path[1]}" if path else Path("/", given).as_uri()
    url, name = URL(given), re.search(r'IndexName\(\s*"([^"]+)"', settings)
    ignored = set(map(int, re.findall(r"StatusCode\(\s*(\d+)", settings)))
    if url.host == _PYTORCH_HOST and "ignore_error_codes: Some" not in settings:
        ignored = {403}
    return Index(bare(url), _find_login(url, name[1] if name else None), ignored)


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


def bare(url: URL) -> URL:
    return URL(str(url.copy_with(userinfo=b"")).rstrip("/") + "/")


def _find_login(url: URL, name: str | None) -> tuple[str, str] | None:
    if name:
        prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', name.upper())}"
        login = os.environ.get(f"{prefix}_USERNAME", ""), os.environ.get(f"{prefix}_PASSWORD", "")
        if any(login):
            return login
    return (url.username, url.password) if url.userinfo else get_netrc_auth(str(url))
