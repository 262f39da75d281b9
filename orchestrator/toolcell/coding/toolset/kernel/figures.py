"""Makes pyplot show its figures in the cell's result.

Showing a figure closes it, so that the next plot starts a new one. A plain `pyplot.savefig` would then write
a blank picture, so the figure that was current is kept for it.
"""

import sys
from functools import wraps
from typing import Any

from IPython.display import display

from .tracebacks import tell

_last_shown: list[Any] = []  # One figure, or none.


def show(*_: object, **__: object) -> None:
    """Takes the place of `pyplot.show`, so that it works with any backend."""
    if (helpers := sys.modules.get("matplotlib._pylab_helpers")) and helpers.Gcf.figs:
        managers = [each for each in helpers.Gcf.figs.values() if not _is_blank(each.canvas.figure)]
        if managers:
            _last_shown[:] = [managers[-1].canvas.figure]  # The current one is last.
        try:
            for manager in sorted(managers, key=lambda each: each.num):
                display(manager.canvas.figure)
        finally:
            helpers.Gcf.destroy_all()


def adapt_pyplot(pyplot: Any) -> None:
    save_current, save, close = pyplot.savefig, pyplot.Figure.savefig, pyplot.close

    @wraps(save_current)
    def save_current_or_last_shown(*arguments: Any, **options: Any) -> None:
        if pyplot.get_fignums() and not _is_blank(pyplot.gcf()):
            save_current(*arguments, **options)
        elif _last_shown:
            _last_shown[0].savefig(*arguments, **options)
            tell("[Nothing new had been plotted, so savefig saved the figure that was last shown.]")
        else:
            raise RuntimeError("There is no figure to save. Plot it, and call savefig before closing it.")

    @wraps(save)
    def save_and_report_blank(figure: Any, *arguments: Any, **options: Any) -> None:
        save(figure, *arguments, **options)
        if _is_blank(figure):
            tell("[The saved figure is blank. A new one starts after plt.show(), and in each cell.]")

    @wraps(close)
    def close_and_forget(*arguments: Any, **options: Any) -> None:
        _last_shown.clear()  # Or a later `savefig` would save an older figure than the one closed here.
        close(*arguments, **options)

    pyplot.show, pyplot.savefig, pyplot.close = show, save_current_or_last_shown, close_and_forget
    pyplot.Figure.savefig = save_and_report_blank
    pyplot.Figure.show = lambda figure, warn=True: display(figure)


def _is_blank(figure: Any) -> bool:
    return len(figure.get_children()) <= 1  # It has only its background.
