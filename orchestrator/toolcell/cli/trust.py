"""The command that marks a folder's toolcell.toml, or an agent file, as trusted."""

import re
from pathlib import Path
from typing import Annotated

import typer

from toolcell.cli import console
from toolcell.cli.options import Json

_WARNINGS = {
    "redis_url": "Whoever runs this Redis gets your tools, prompts and results, and can give workers work.",
    "home": "Your jobs, files and logs are kept here, and those already here are used.",
    "store": "Your workspaces' files go here.",
    "model": "Your prompts go to this model, with your key.",
    "base_image": "Your tools run in this image, with their secrets.",
    "images": "Toolsets can run in these images.",
    "runtime": "This takes the place of the engine's own isolation.",
    "private_hosts": "Tools can reach these hosts, although they are private.",
    "secret_hosts": "These hosts are sent your secrets.",
    "trust_proxy": "Only your proxy keeps tools from private addresses.",
    "ceiling": "This is the most that callers can grant.",
    "tenants": "This is the most that these tenants can grant.",
    "api_tokens": "Whoever has these can use `toolcell serve`.",
    "named_tokens": "Whoever has these can use `toolcell serve`, within their scopes.",
    "redis_image": "This image is run, and holds all your jobs.",
    "jaeger_image": "This image is run, and gets your traces.",
}
_CREDENTIALS = re.compile(r"(?<=://)[^/?#]*(?=@)|(?<=password=)[^&]*")


def trust(
    agent: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Trust what this agent file grants and waives instead."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Agree without being asked.")] = False,
    revoke: Annotated[bool, typer.Option("--revoke", help="Stop trusting it.")] = False,
    json: Json = False,
) -> None:
    """Show what this folder's toolcell.toml sets, and ask whether to trust it until it changes.

    \b
    Examples:
      toolcell trust
      toolcell trust --agent agent.toml
    """
    from toolcell_runtime.settings.loading import FOLDER_FILE, parse_file, read_folder_file, validate_settings
    from toolcell_runtime.trust import record_trust, revoke_trust

    if agent and not revoke:
        from toolcell.cli.agent_file.consent import trust_agent
        from toolcell.cli.agent_file.reading import read_agent_file

        asks = trust_agent(read_agent_file(agent), yes=yes)
        record = {"path": str(agent.absolute()), "trusted": True, "asks": asks}
        console.show_either(json, record, f"{agent.absolute()} is trusted until it asks for something else.")
        return
    path = (agent or FOLDER_FILE).absolute()
    shown = {}
    if revoke:
        revoke_trust(path)
    else:
        content = read_folder_file()  # Once, so that what is trusted is what was shown.
        values = parse_file(FOLDER_FILE, content)
        validate_settings(values, FOLDER_FILE, {})
        shown = {name: _without_secrets(name, value) for name, value in values.items()}
        for name, value in shown.items():
            console.note(f"{name} = {console.as_json(value, ascii_only=True)}")
            if name in _WARNINGS:
                console.note(f"  {_WARNINGS[name]}", color="yellow")
        console.confirm("Trust these settings?", yes=yes)
        record_trust(path, content)
    text = f"{path} is {'not trusted' if revoke else 'trusted until it changes'}."
    console.show_either(json, {"path": str(path), "trusted": not revoke, "settings": shown}, text)


def _without_secrets(name: str, value: object) -> object:
    if name == "api_tokens" and isinstance(value, dict):
        return dict.fromkeys(value, "***")
    if name == "named_tokens" and isinstance(value, dict):
        return {owner: named | {"token": "***"} for owner, named in value.items()}
    return _CREDENTIALS.sub("***", value) if isinstance(value, str) else value
