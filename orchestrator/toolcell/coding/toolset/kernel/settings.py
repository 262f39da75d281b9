"""The state of the process and of libraries: the kernel's defaults for it, and the part that is saved."""

import importlib
import multiprocessing.util
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ..output import PYTHON_SETTINGS
from .figures import adapt_pyplot
from .tracebacks import tell

_PANDAS_OPTIONS = {
    "display.max_columns": 100,
    "display.expand_frame_repr": False,
    "display.max_colwidth": 100,
}
_NO_BROWSER = "[A plotly figure cannot be shown. Save it with write_html, or draw it with matplotlib.]"
_first_environment: dict[str, str] = {}


def prepare_environment() -> None:
    os.environ.update(PYTHON_SETTINGS)
    _first_environment.update(os.environ)
    # Only a forked process has the functions of cells. The user can still choose another method.
    vars(multiprocessing.context._default_context)["_default_context"] = multiprocessing.get_context("fork")
    # Libraries such as joblib pass the kernel's flags to their helpers, and -I hides what pip has installed.
    flags = [flag for flag in vars(subprocess)["_args_from_interpreter_flags"]() if flag != "-I"]
    for module in (subprocess, multiprocessing.util):
        vars(module)["_args_from_interpreter_flags"] = flags.copy


def _set_pandas_options(pandas: Any, options: dict[str, Any] = _PANDAS_OPTIONS) -> None:
    for key, value in options.items():
        pandas.set_option(key, value)


AFTER_IMPORT: dict[str, Callable[[Any], object]] = {
    "matplotlib.pyplot": adapt_pyplot,
    "pandas": _set_pandas_options,
    "plotly.io": lambda io: vars(io).update(show=lambda *_, **__: tell(_NO_BROWSER)),
    "polars": lambda polars: (
        polars.Config.set_tbl_cols(100).set_tbl_width_chars(4000).set_fmt_str_lengths(100)
    ),
}


def _changed_environment(_: Any) -> dict[str, str | None]:
    """Only the changes, since the next sandbox has its own values for the rest."""
    names = {name for name, _ in _first_environment.items() ^ os.environ.items()}
    return {name: os.environ.get(name) for name in sorted(names)}


def _set_environment(_: Any, changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    time.tzset()


def _set_path(_: Any, path: list[str]) -> None:
    for place, folder in enumerate(sys.path):  # What pip has added since the save keeps its place.
        if folder not in path:
            path.insert(place, folder)
    sys.path[:] = path


def _changed_pandas_options(pandas: Any) -> dict[str, Any]:
    config = pandas._config.config
    return {
        key: value
        for key, option in config._registered_options.items()
        if key not in config._deprecated_options
        and (value := pandas.get_option(key)) != _PANDAS_OPTIONS.get(key, option.defval)
    }


def _changed_rc_params(matplotlib: Any) -> dict[str, Any]:
    now, first = matplotlib.rcParams, matplotlib.rcParamsOrig
    return {key: now[key] for key in now if key != "backend" and now[key] != first[key]}


def _set_warning_filters(warnings: Any, filters: list[Any]) -> None:
    filters = filters + [each for each in warnings.filters if each not in filters]
    warnings.resetwarnings()
    warnings.filters.extend(filters)


class _Setting(NamedTuple):
    module: str
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]


# They are restored in this order, and the first three decide what later imports find.
SAVED = {
    "os.environ": _Setting("os", _changed_environment, _set_environment),
    "sys.path": _Setting("sys", lambda _: sys.path.copy(), _set_path),
    "os.getcwd()": _Setting("os", lambda os: os.getcwd(), lambda os, folder: os.chdir(folder)),
    "sys.getrecursionlimit()": _Setting(
        "sys", lambda sys: sys.getrecursionlimit(), lambda sys, limit: sys.setrecursionlimit(limit)
    ),
    "warnings.filters": _Setting(  # A library adds the filters for its own categories when it is imported.
        "warnings",
        lambda warnings: [each for each in warnings.filters if each[2].__module__ == "builtins"],
        _set_warning_filters,
    ),
    "random.getstate()": _Setting("random", lambda it: it.getstate(), lambda it, state: it.setstate(state)),
    "decimal.getcontext()": _Setting(
        "decimal", lambda it: it.getcontext(), lambda it, new: it.setcontext(new)
    ),
    "numpy.random.get_state()": _Setting(
        "numpy.random", lambda it: it.get_state(legacy=False), lambda it, state: it.set_state(state)
    ),
    "numpy.geterr()": _Setting("numpy", lambda it: it.geterr(), lambda it, new: it.seterr(**new)),
    "pandas.options": _Setting("pandas", _changed_pandas_options, _set_pandas_options),
    "matplotlib.rcParams": _Setting(
        "matplotlib", _changed_rc_params, lambda it, new: it.rcParams.update(new)
    ),
}


def read_settings() -> dict[str, Any]:
    values = {}
    for name, setting in SAVED.items():
        with suppress(Exception):  # Its library is not imported, or the working directory is gone.
            if value := setting.read(sys.modules[setting.module]):
                values[name] = value
    return values


def write_setting(name: str, value: Any) -> None:
    SAVED[name].write(importlib.import_module(SAVED[name].module), value)
