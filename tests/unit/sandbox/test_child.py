"""The supervisor's view of a child, which these tests play themselves."""

import os
import resource
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import pytest

from toolcell_proto.wire.frames import Kind, encode
from toolcell_runner.supervisor.child import Child
from toolcell_runner.supervisor.poller import Poller


@pytest.fixture
def crowded():
    """Takes each descriptor that `select` can watch, as a session's connections can."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        descriptor = 0
        while descriptor < 1024:
            stack.callback(os.close, descriptor := os.open(os.devnull, os.O_RDONLY))
        yield stack


def test_a_childs_last_words_are_read_from_descriptors_past_1024(crowded, monkeypatch):
    monkeypatch.setattr("toolcell_runner.supervisor.child.as_tool", nullcontext)
    ends = []
    template = SimpleNamespace(fork=lambda _, theirs: ends.extend(map(os.dup, theirs)))
    child = Child(template, Poller(), print, "")
    crowded.callback(child.close)
    for end in ends:
        crowded.callback(os.close, end)
    child.called = True
    child.drain()  # Nothing is there yet, and neither may wait for it.
    child.read_last_prints()

    os.write(ends[0], encode(Kind.ANSWER, b"42"))
    os.write(ends[1], b"Done.")
    child.drain()
    child.read_last_prints()

    assert child.report() == [(Kind.STDOUT, b"Done."), (Kind.ANSWER, b"42")]
