"""Settings and arguments that look like credentials, by their names or by their values."""

import re

_NAME = re.compile(
    r"(^|_)([A-Z]*(TOKEN(?!S)|SECRET|PASSWORD|PASSWD|APIKEY)|KEY|PASS|PASSPHRASE|PWD|PAT|CREDENTIALS?|AUTH|"
    r"AUTHORIZATION|BEARER|COOKIES?|WEBHOOK(_URL)?)S?(_?\d+)?$"
)
_HARMLESS = re.compile(r"\d{0,5}|true|false|yes|no|on|off|none|null", re.IGNORECASE)
_VALUE = re.compile(
    r"://[^/\s:@]*:[^/\s@]+@"  # A URL with a password.
    r"|(?i:(?<![a-z])(token|api_?key|secret|password|pwd)=[^\s&;]{4})"
    r"|\b(Bearer|Basic) [\w.+/=-]{12}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY"
    r"|(?<![\w/.-])(sk[-_]|rk_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|ntn_|sbp_|hf_|tvly-|AIza|AKIA|eyJ)"
    r"(?=[\w-]*[A-Z0-9])[\w-]{16}"
)
_REFERENCE = re.compile(r"\$\{[^}]*?(?::-([^}]*))?\}")
_FILE = re.compile(r"(~|\.{0,2})/.*\.[a-z0-9]{2,5}")
_NAMED = re.compile(r"([\w-]+)[=:](?!//)(.*)")  # As in `--key=1` and `X-Key: 1`.
_JSON_PAIR = re.compile(r'"([\w-]+)"\s*:\s*"([^"\n]*)"|(?="(--[\w-]+)"\s*,\s*"(?!-)([^"\n]*)")|"([^"\n]*)"')


def credential_name(name: str, value: str) -> str | None:
    """If a variable's or an option's value looks like a credential, the name that it goes by.

    A reference such as `${KEY}` is none, though its default may be. Neither is the path of a key's file.
    """
    value = _REFERENCE.sub(lambda found: found[1] or "", value)
    inner = _NAMED.fullmatch(value)
    for its_name, text in [inner.groups(), (name, value)] if inner else [(name, value)]:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", its_name.lstrip("-")).upper()
        is_harmless = _HARMLESS.fullmatch(text.strip().removeprefix("Bearer")) or _FILE.fullmatch(text)
        if _VALUE.search(text) or (_NAME.search(words) and not is_harmless):
            return words or "KEY"
    return None


def configures_server_with_credential(content: bytes) -> bool:
    """Whether this is an MCP client's file of servers, with a key written into it."""
    if not re.search(rb'"(mcpServers|servers)"\s*:\s*\{', content):
        return False
    text = content.decode(errors="replace")
    found = _JSON_PAIR.findall(text)
    return bool(_VALUE.search(_REFERENCE.sub("&", text))) or any(
        credential_name(key or option, value or argument or word)
        for key, value, option, argument, word in found
    )
