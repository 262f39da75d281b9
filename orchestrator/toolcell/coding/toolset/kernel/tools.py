"""The kernel's tools. The worker calls the last two itself, and no model sees them."""

from functools import cache
from typing import Any

from toolcell import tool

from ..choices import CLASSES, FUNCTIONS, STUBS
from ..limits import LIMITS, PACKAGES, WHAT_LASTS, WRITES
from .kernel import Kernel
from .shell import Shell

_shell = Shell.instance()  # At import, so that a new session's first cell need not wait for it.


@cache
def _kernel() -> Kernel:
    """Not at import, because the processes of the other tools are forked from the same one."""
    if not STUBS:
        return Kernel(_shell, {})
    from .. import calls, relay  # Only then does the bundle have them.

    return Kernel(_shell, calls.define(FUNCTIONS, CLASSES, relay.send))


@tool(
    description=(
        "Run a cell of Python, as in Jupyter, and get its exit code and what it printed. Top-level await, "
        "display(), !command and %magics work. Matplotlib figures come back as images, and are closed when "
        f"the cell ends, so call savefig in the same cell. {WHAT_LASTS} "
        f"You can import {', '.join(['the standard library', *PACKAGES])}.{STUBS}"
    ),
    permissions=WRITES,
    prints_are_output=True,
    **LIMITS,
)
def run_python(code: str) -> dict[str, Any]:
    """
    Args:
        code: The cell. If it ends with an expression, that is printed.
    """
    with _kernel().serving() as kernel:
        return kernel.run_cell(code)


@tool(permissions=WRITES, **LIMITS)
def save_variables() -> dict[str, list[str]]:
    """Send the kernel's variables to the worker, and name what could not be saved."""
    with _kernel().serving() as kernel:
        return kernel.save()


@tool(permissions=WRITES, **LIMITS)
def restore_variables() -> dict[str, list[str]]:
    """Load the variables of the session's last save, and name those that could not be loaded."""
    with _kernel().serving() as kernel:
        return kernel.restore()
