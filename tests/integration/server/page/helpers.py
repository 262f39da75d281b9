"""The people who use the page in these tests, and the parts of it that they use most."""

from pathlib import Path

MODEL = "anthropic:claude-sonnet-4-6"
HOLDERS = {"ada": "submit approve", "bob": "approve", "leaver": "read"}
TOOLS = Path(__file__).with_name("office.py")


def token_of(name):
    return f"token-of-{name}-for-tests"


def write_tokens(path, names):
    tables = (
        f"[named_tokens.{name}]\ntoken = '{token_of(name)}'\nscopes = {HOLDERS[name].split()}\n"
        for name in names
    )
    path.write_text("".join(tables))


def states(page):
    return page.locator(".call > summary .pill")


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()
