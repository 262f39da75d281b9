"""The usual files of credentials, which neither a bundle nor a workspace takes from a folder."""

import fnmatch
import re

from toolcell_runtime.credential_values import configures_server_with_credential

HEAD_BYTES = 65536
"""How much of a file is searched for a private key."""

_NAMES = (
    ".env .env[!a-z]* .envrc* .envs *.env .dev.vars* toolcell.toml .toolcell .netrc .pypirc .npmrc .pgpass "
    ".git-credentials .htpasswd .my.cnf .s3cfg .boto .vault-token .secrets .ssh .aws .azure .gnupg .kube "
    ".docker id_rsa id_dsa id_ecdsa id_ed25519 *.key *.p12 *.pfx *.tfstate *.tfstate.backup terraform.tfvars "
    "secrets.toml secrets.json secrets.yaml secrets.yml credentials.json credentials.toml token.json "
    "auth.toml client_secret*.json service[-_]account*.json application_default_credentials.json"
)
_FILE_PATH = re.compile(r"(^|/)(credentials|kubeconfig|gh/hosts\.yml)$")  # A folder so named may hold code.
_NAME = re.compile("|".join(map(fnmatch.translate, _NAMES.split())), re.IGNORECASE)
_TEMPLATE = re.compile(r"(.*\.)?((example|sample|template)\.env|env\.(.+\.)?(example|sample|template|dist))")
_PRIVATE_KEY = re.compile(rb'(^|^\xef\xbb\xbf|"private_key": ?")-----BEGIN [A-Z ]*PRIVATE KEY', re.MULTILINE)
_GIT_CONFIG = re.compile(r"(.*/)?[^/]*\.git/((modules/.+/)?config|(.+/)?config\.worktree)")
_GIT_LOGIN = re.compile(
    rb"(?<=http://)[^/\s]+@|(?<=https://)[^/\s]+@|^[ \t]*(extraheader|password|token)[ \t]*=.*\n?",
    re.IGNORECASE | re.MULTILINE,
)


def is_credential_name(name: str) -> bool:
    return bool(_NAME.match(name)) and not _TEMPLATE.fullmatch(name.lower())


def is_credential_file(path: str, content: bytes) -> bool:
    """For what `is_credential_name` cannot tell: a .pem file may be a key, or only a certificate."""
    head = content[:HEAD_BYTES]
    holds_key = not path.endswith(".py") and b"PRIVATE KEY" in head and _PRIVATE_KEY.search(head)
    lists_servers = path.endswith((".json", ".jsonc")) and configures_server_with_credential(head)
    return bool(holds_key or lists_servers or _FILE_PATH.search(path))


def is_git_config(path: str) -> bool:
    return bool(_GIT_CONFIG.fullmatch(path))


def without_git_logins(config: bytes) -> bytes:
    """People put tokens in a remote's URL, and CI systems put them in a header."""
    return _GIT_LOGIN.sub(b"", config)
