"""Runs a test's own function inside a sandbox, through the public client, in each mode of isolation."""

import inspect
import os
import textwrap

import pytest

from toolcell_workers.engine.options import WORKER_LABEL

SECRET = "s3cr3t-0f-the-0perator"
MODES = ("process", "container", "gvisor")

PROBE = """
import contextlib, ctypes, errno, mmap, os, random, resource, signal, socket
import subprocess, sys, tempfile, threading, time
from pathlib import Path

from toolcell import Permissions, ToolContext, ToolFailure, tool

KEPT = []
SHARED = mmap.mmap(-1, 16)
SCRATCH_FILE = tempfile.TemporaryFile()


def _run(ctx, source, name, arguments):
    names = {**globals(), "ctx": ctx}
    exec(source, names)
    return names[name](*arguments)


def _offer(name, **options):
    def run(ctx: ToolContext, source: str, name: str, arguments: list):
        return _run(ctx, source, name, arguments)

    tool(name=name, **options)(run)


_offer("plain")
_offer("brief", timeout=1)
_offer("small", memory="128MB", disk="16MB")
_offer("roomy", memory="128MB", disk="256MB")
_offer("trusted", permissions=Permissions(secrets=["TOKEN"]))
_offer("wanting", permissions=Permissions(secrets=["ABSENT"]))
"""
"""Each tool runs the function that it is sent. That function may use these imports and names, and `ctx`."""


def modes(*, quick=("process",), without=()):
    """Run a test in every mode. Those that are not `quick` run with `-m slow`."""
    return pytest.mark.parametrize(
        "mode",
        [
            pytest.param(mode, marks=() if mode in quick else pytest.mark.slow)
            for mode in MODES
            if mode not in without
        ],
    )


def shipped(function, *arguments):
    """The arguments with which a probe runs `function`."""
    source = textwrap.dedent(inspect.getsource(function))
    return {"source": source, "name": function.__name__, "arguments": list(arguments)}


def containers_of(engine, worker_id):
    return {
        each["Id"]
        for each in engine.api.containers(all=True, filters={"label": f"{WORKER_LABEL}={worker_id}"})
    }


def processes_of(engine, container):
    try:
        return str(engine.api.top(container)["Processes"])
    except OSError:  # It has just gone.
        return ""


class Cell:
    def __init__(self, stack, folder, isolation="process"):
        self.stack, self.client = stack, stack.client()
        self._folder, self._isolation, self._loaded = folder, isolation, 0
        self.probe = self.load(PROBE, allow=["secret:TOKEN", "secret:ABSENT"])

    def load(self, source, client=None, **options):
        self._loaded += 1
        path = self._folder / str(self._loaded) / "tools.py"
        path.parent.mkdir()
        path.write_text(textwrap.dedent(source))
        return (client or self.client).load(path, isolation=self._isolation, **options)

    def call(self, function, *arguments, tool="plain"):
        return self.probe.call(tool, shipped(function, *arguments))

    def run(self, function, *arguments, tool="plain"):
        result = self.call(function, *arguments, tool=tool)
        assert result.ok, result
        return result.output

    def assert_next_call_works_alone(self, tool="plain"):
        def count_processes():
            return sum(name.isdigit() for name in os.listdir("/proc"))  # noqa: PTH208

        assert self.run(count_processes, tool=tool) == 3  # The supervisor, the template and the call.
