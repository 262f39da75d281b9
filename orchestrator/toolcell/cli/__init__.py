"""The `toolcell` command. A command imports what it needs when it runs, so that help is instant."""

import signal
import sys

from toolcell_proto.errors import ToolcellError, UsageError


def main() -> None:
    from toolcell.cli import console
    from toolcell.cli.app import build_app

    # So that `kill` cancels the job and stops the embedded stack, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        build_app()(prog_name="toolcell")
    except ToolcellError as error:
        if "--json" in sys.argv:
            console.show_json({"ok": False, "error": str(error)})
        console.note(f"Error: {error}", color="red")
        sys.exit(2 if isinstance(error, UsageError) else 1)
