"""The forms in which a program may write a secret by accident: escaped, encoded, shortened or in part."""

import base64
import html
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from html.entities import codepoint2name
from typing import NamedTuple
from urllib.parse import quote, quote_plus, unquote

from toolcell_proto.hosts import Host

MIN_STRONG_LENGTH = 8
MAX_ESCAPE_LENGTH = 10  # For each byte of a character, as in "&thetasym;".
_WORD = re.compile(r"[A-Za-z][a-z]{,9}|[A-Z]{,10}|[0-9]{,10}")
# A token starts after an escape such as \n or %3D too, but neither starts nor ends at a decimal point.
_TOKEN_START = r"(?:(?<![0-9A-Za-z_À-ӿ])(?<![0-9]\.)|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_TOKEN_END = r"(?![0-9A-Za-z_À-ӿ]|\.[0-9])"
_PASSWORD_NAME = r"(?i:key|token|secret|pass|password|passwd|passphrase|pwd|sig|signature|auth)"
_NAME_OF_A_THING = re.compile(
    r"""(?ix) (?:name | database | db | catalog | source | host | server | user | email | region | bucket
                | (?:tenant|project|client|subscription|user|account)[ _-]?(?:id)?)=([\w.@-]+)
    | (?:postgres|mysql|mariadb|mongodb|mssql|oracle|snowflake|clickhouse)[\w+]*://(?:\S*@)?([^?;\s]+)"""
)


class Spelling(NamedTuple):
    text: str
    pattern: str
    """Matches only where `text` occurs."""
    in_data: bool = True
    """False if ordinary data could hold it too. It is then redacted only from errors, prints and the like."""


def spellings_of(secret: str) -> Iterator[Spelling]:
    whole = secret.strip()
    yield from _spell_credential(whole)
    yield from _spell_host(whole, in_data="." in whole)
    try:
        fields = list(_json_strings("", json.loads(whole)))
    except ValueError:
        fields = [("", whole)]
    for name, text in fields:
        named = [text] if re.search(f"{_PASSWORD_NAME}$", name) else []
        for password in {
            each for part in (*named, *_passwords(text)) for each in (part.strip(), unquote(part).strip())
        }:
            if len(password) > 2:
                is_word = _WORD.fullmatch(password)
                yield from _spell(password, in_data=False) if is_word else _spell_credential(password)
        names = " ".join(map("".join, _NAME_OF_A_THING.findall(f"{name}={text}")))
        for key in _keys(text):
            yield from _spell(key, in_data=key not in names)
        for host in re.findall(r"(?i)(?://(?:\S*@)?|\b(?:host|server)=)(\[.*?\]|[\w.-]+)", f"{name}={text}"):
            yield from _spell_host(host, in_data=False)
        for target in re.findall(r"//[^/\s]+(/\S{15,})", text):  # HTTP clients name it apart from the host.
            yield from _spell(target, in_data=False)


def unguessable_spellings_of(secret: str) -> set[str]:
    """The spellings to look for in text that code can choose, when that code must not learn the secret.

    Shortened values are left out, or the code could guess the secret a letter at a time from what is found.
    """
    found = {
        text
        for text, _, in_data in spellings_of(secret)
        if in_data and len(text) >= MIN_STRONG_LENGTH and "..." not in (text[:3], text[-3:])
    }
    return found | escapes_of(secret)


def pattern_for_any_escaping(value: bytes) -> bytes:
    """For lower-case text. Libraries differ in which characters they escape, so each may be or not."""
    return os.fsencode(re.sub(r"[^a-z0-9]", lambda match: _any_escape(match[0]), os.fsdecode(value.lower())))


def _any_escape(character: str) -> str:
    code, utf_16 = ord(character), character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    entity = "apos" if character == "'" else codepoint2name.get(code, f"#{code}").lower()
    forms = [
        "".join(f"%(?:25)?{byte:02x}" for byte in os.fsencode(character)),  # Twice, in a URL within a URL.
        "".join(rf"\\u{unit}" for unit in utf_16),
        f"&(?:#0{{,2}}{code}|#x0{{,2}}{code:x}|{entity});",
        *map(re.escape, sorted(escapes_of(character), key=lambda form: (-len(form), form))),
    ]
    return f"(?>{'|'.join(forms)})"  # Some forms overlap, so backtracking would take exponential time.


def escapes_of(text: str) -> set[str]:
    data = os.fsencode(text)
    forms = {text, repr(text)[1:-1], repr(data)[2:-1], html.escape(text)}
    forms |= {quote(data), quote(data, safe=""), quote_plus(data)}
    forms.add(quote(data, safe="!#$%&'()*+,/:;=?@[]"))  # As clients mend a URL that was put together by hand.
    for in_json in (json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]):
        forms |= {in_json, in_json.replace("/", "\\/")}
    return forms


def _json_strings(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else ((name, item) for item in value):
            yield from _json_strings(key, item)


def _passwords(text: str) -> Iterator[str]:
    """Those in `user:password`, alone or in a URL, and in `password=...` or its like."""
    logins = re.findall(r"(?:^|//)([^:/\s]*):(?!//)(\S+)@", text)
    for user, password in logins or re.findall(r"^([\w.@-]+):(?!//)(\S+)$", text):
        if password != user:  # As in postgres:postgres, which hides nothing.
            yield from (password, f"{user}:{password}") if user else (password,)
    separator = "&" if re.search(r"\?\w+=", text) else ";" if ";" in text else " "
    value = rf"""(?:"(.*?)"|'(.*?)'|\{{(.*?)\}}|([^{separator}\r\n]+))"""
    yield from map("".join, re.findall(rf"{_PASSWORD_NAME} *(?:=|: ) *{value}", text))


def _keys(text: str) -> Iterator[str]:
    """The lines of a PEM key, and any other long run that does not read as words."""
    line = r"(?m)^[ \t]*([A-Za-z0-9+/=]{12,})\r?$"
    yield from re.findall(line, text)
    text = re.sub(r"\beyJ[\w-]+(?=\.eyJ)", "", text)  # Every JWT of an issuer has the same header.
    for run in re.findall(r"[\w-]{16,}(?![\w-]|=[^=;&\s])", re.sub(line, "", text)):
        changes = re.findall(r"[0-9](?=[A-Za-z])|[A-Za-z](?=[0-9])|[a-z](?=[A-Z])", run)
        if len(changes) > 2 or re.search(r"(?i)[a-z]{20}|(?=[a-z]*[0-9])[a-z0-9]{16}", run):
            yield run


def _spell_host(text: str, in_data: bool) -> Iterator[Spelling]:
    """As clients and the gate write a host: in lower-case ASCII, and apart from its port."""
    with suppress(ValueError):
        name = Host.parse(text).name
        if name != "127.0.0.1" and len(name) >= (6 if "." in name else 10):
            yield from (each for host in {name, text, text.lower()} for each in _spell(host, in_data))


def _spell_credential(text: str) -> Iterator[Spelling]:
    yield from _spell(text)
    if len(data := os.fsencode(text)) >= 6:
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            for offset in range(3):  # It may be inside a longer text, as in basic authentication.
                # A letter holds six bits. Those at either end may share theirs with the text around.
                letters = encode(bytes(offset) + data).decode()
                first, last = (offset * 8 + 5) // 6, (offset + len(data)) * 8 // 6
                yield from (
                    Spelling(each, re.escape(each)) for each in (letters[first:], letters[first:last])
                )
    # pydantic, for one, shortens a value to its two ends. A short end may be a public prefix, as in sk-live-.
    for length in range(MIN_STRONG_LENGTH, min(len(text), 26)):
        head, tail = text[:length], text[-length:]
        yield Spelling(f"{head}...", rf"{re.escape(head)}(?=\.\.\.)", length >= 16)
        yield Spelling(f"...{tail}", rf"(?<=\.\.\.){re.escape(tail)}", length >= 16)


def _spell(text: str, in_data: bool = True) -> Iterator[Spelling]:
    forms = escapes_of(text)
    if in_data and len(text) >= MIN_STRONG_LENGTH and not _WORD.fullmatch(text):
        forms.add(os.fsdecode(text.encode("utf-16-le", "replace")).rstrip("\0"))
        yield from (Spelling(form, re.escape(form)) for form in forms)
    else:
        start, end = _TOKEN_START * text[0].isalnum(), _TOKEN_END * text[-1].isalnum()
        yield from (Spelling(form, start + re.escape(form) + end, in_data) for form in forms)
