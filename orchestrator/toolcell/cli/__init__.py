"""The `toolcell` command. A command imports what it needs when it runs, so that help is instant."""

import gc
import io
import signal
import sys

from toolcell_proto.errors import ToolcellError, UsageError


def main() -> None:
    # So that `kill` cancels the job and stops the embedded stack, as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run_command()
    except KeyboardInterrupt:  # Outside a command. Typer handles an interrupt during one.
        sys.exit(128 + signal.SIGINT)
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):  # A signal during exit would print a traceback.
            signal.signal(number, signal.SIG_DFL)
        gc.freeze()  # Or Python would spend a tenth of a second collecting objects as it exits.


def _run_command() -> None:
    from toolcell.cli import console
    from toolcell.cli.app import build_app

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a character of a result.
    try:
        build_app()(prog_name="toolcell")
    except (ToolcellError, OSError) as error:
        console.note(f"Error: {error}", color="red")
        if "--json" in sys.argv and isinstance(error, ToolcellError):
            console.show_json({"ok": False, "error": str(error)})
        sys.exit(2 if isinstance(error, UsageError) else 1)
