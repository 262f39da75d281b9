"""A project's page in the simple repository API (PEP 503 and 691), read and written. It does no I/O.

A page is written anew from known fields, so none of the index's URLs, which may hold a token, is in it.
"""

import html
import re
from contextlib import suppress
from html.parser import HTMLParser
from typing import Any
from urllib.parse import quote, unquote, urldefrag, urljoin, urlsplit

from pydantic import BaseModel, Field
from pydantic_core import from_json, to_json

JSON = "application/vnd.pypi.simple.v1+json"
HTML = "text/html; charset=utf-8"
FILE_NAME = r"[A-Za-z0-9][A-Za-z0-9._+!-]{0,250}"

_HASH = re.compile(r"(md5|sha[0-9_]+|blake2[bs])=([0-9a-fA-F]+)")


class Link(BaseModel):
    """One file of a project. The fields are named as in the JSON form."""

    filename: str = Field(pattern=f"^{FILE_NAME}$")
    url: str
    hashes: dict[str, str] = Field(default_factory=dict)
    requires_python: str | None = Field(default=None, alias="requires-python")
    core_metadata: bool | dict[str, str] | None = Field(default=None, alias="core-metadata")
    yanked: bool | str | None = None
    size: int | None = None
    upload_time: str | None = Field(default=None, alias="upload-time")


def read_page(page: bytes, content_type: str, url: str) -> list[Link]:
    """The links, made absolute, without any that is malformed. Raises ValueError for what is no page."""
    if "json" in content_type:
        entries = document.get("files") if isinstance(document := from_json(page), dict) else None
        if not isinstance(entries, list):
            raise ValueError("no list of files")
    else:
        anchors = _Anchors(url)
        try:
            anchors.feed(page.decode(errors="replace"))
        except AssertionError:  # The parser's answer to a malformed declaration.
            raise ValueError("not HTML") from None
        entries, url = anchors.entries, anchors.base
    links = []
    for entry in entries:
        with suppress(ValueError):
            link = Link.model_validate(entry)
            link.url = urldefrag(urljoin(url, link.url)).url
            links.append(link)
    return links


def write_page(project: str, links: list[Link], content_type: str) -> bytes:
    """Each file is linked as /files/PROJECT/FILENAME."""
    urls = [f"/files/{project}/{quote(link.filename)}" for link in links]
    if content_type == JSON:
        files = [
            link.model_dump(by_alias=True, exclude_none=True) | {"url": url}
            for link, url in zip(links, urls, strict=True)
        ]
        return to_json({"meta": {"api-version": "1.0"}, "name": project, "files": files})
    return f"<!DOCTYPE html>\n<html><body>\n{''.join(map(_anchor, links, urls))}</body></html>\n".encode()


class _Anchors(HTMLParser):
    def __init__(self, base: str) -> None:
        super().__init__()
        self.base = base
        self.entries: list[dict[str, Any]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = dict(attrs)
        href = found.get("href")
        with suppress(ValueError):
            if href and tag == "base":
                self.base = urljoin(self.base, href)
            elif href and tag == "a":
                parts = urlsplit(href)
                metadata = found.get("data-core-metadata") or found.get("data-dist-info-metadata") or ""
                entry = {
                    "filename": unquote(parts.path.rpartition("/")[2]),
                    "url": href,
                    "hashes": _read_hash(parts.fragment),
                    "requires-python": found.get("data-requires-python"),
                    "core-metadata": _read_hash(metadata) or metadata == "true",
                    "yanked": found.get("data-yanked") or "data-yanked" in found,
                    "upload-time": found.get("data-upload-time"),
                }
                self.entries.append(entry)


def _read_hash(text: str) -> dict[str, str]:
    return {parts[1]: parts[2]} if (parts := _HASH.fullmatch(text)) else {}


def _write_hash(hashes: dict[str, str]) -> str:
    """HTML has room for only one."""
    name = "sha256" if "sha256" in hashes else next(iter(hashes), None)
    return f"{name}={hashes[name]}" if name else ""


def _anchor(link: Link, url: str) -> str:
    metadata = link.core_metadata
    attributes = {
        "href": f"{url}#{_write_hash(link.hashes)}" if link.hashes else url,
        "data-requires-python": link.requires_python,
        "data-core-metadata": _write_hash(metadata) if isinstance(metadata, dict) else metadata and "true",
        "data-yanked": "yanked" if link.yanked is True else link.yanked,
        "data-upload-time": link.upload_time,
    }
    text = " ".join(f'{name}="{html.escape(value)}"' for name, value in attributes.items() if value)
    return f"<a {text}>{link.filename}</a>\n"
