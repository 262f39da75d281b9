"""Settings and arguments that look like credentials, by their names or by their values."""

import re

_NAME = re.compile(
    r"(^|_)([A-Z]*(TOKEN|SECRET|PASSWORD|PASSWD|APIKEY)|KEY|PASS|PASSPHRASE|PWD|PAT|CREDENTIALS?|AUTH|"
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
_REFERENCE = re.compile(r"\$\{[^}]*\}")
_JSON_PAIR = re.compile(r'"([\w-]+)"\s*:\s*"([^"\n]*)"|"--([\w-]+)"\s*,\s*"([^"\n]*)"')


def is_credential_value(name: str, value: str) -> bool:
    """`name` is a variable's or an option's. A reference such as `${KEY}` is not itself a credential."""
    value = _REFERENCE.sub("", value)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).upper()
    has_value = not _HARMLESS.fullmatch(value.removeprefix("Bearer").strip())
    return bool((has_value and _NAME.search(words)) or _VALUE.search(value))


def configures_server_with_credential(content: bytes) -> bool:
    """Whether this is an MCP client's file of servers, with a key written into it."""
    if not re.search(rb'"(mcpServers|servers)"\s*:\s*\{', content):
        return False
    text = content.decode(errors="replace")
    pairs = (("".join(found[::2]), "".join(found[1::2])) for found in _JSON_PAIR.findall(text))
    return is_credential_value("", text) or any(is_credential_value(*pair) for pair in pairs)
