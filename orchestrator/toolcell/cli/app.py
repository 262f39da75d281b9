"""Puts the commands together."""

from importlib import import_module
from typing import Annotated

import typer

from toolcell.cli.options import spread_options

# By module, in the order that help lists them.
_COMMANDS = {
    "run": ("run", "submit", "watch"),
    "tools": ("call", "tools"),
    "sessions": ("session", "sessions"),
    "status": ("status",),
    "jobs": ("jobs", "cancel"),
    "deciding": ("approve", "deny", "answer"),
    "groups": ("groups", "retry", "delete"),
    "files": ("files",),
    "trace": ("trace",),
    "roles": ("worker", "orchestrator", "health"),
    "serve": ("serve",),
    "mcp": ("mcp",),
    "stack": ("up", "down", "doctor", "build_base"),
    "trust": ("trust",),
    "demo": ("demo",),
}

_HELP = """Run an AI model's tool calls in Docker sandboxes, from a queue, with one trace per job.

\b
Examples:
  toolcell demo
  toolcell run "What is 15 + 27?" --tools tools.py --model google:gemini-3.8-flash
"""


def build_app() -> typer.Typer:
    app = typer.Typer(
        help=_HELP,
        callback=_take_version,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for module, names in _COMMANDS.items():
        for name in names:
            app.command()(spread_options(getattr(import_module(f"toolcell.cli.{module}"), name)))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"toolcell {version('toolcell')}")
        raise typer.Exit


def _take_version(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_show_version)] = False,
) -> None:
    pass
