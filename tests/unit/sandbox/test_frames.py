"""No bytes from a sandbox crash the worker's reader, hang it, or make it allocate without bound."""

import itertools
import random
import socket
import struct
import threading
import tracemalloc
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell_proto.calls import CallResult
from toolcell_proto.limits import MAX_PRINT_BYTES
from toolcell_proto.wire.frames import HEADER, FrameError, FrameTooLargeError, Kind, encode, encode_pieces
from toolcell_proto.wire.messages import Invocation
from toolcell_workers.attempt import Attempt
from toolcell_workers.countdown import Countdown
from toolcell_workers.engine import postmortem
from toolcell_workers.engine.options import DEFAULT_SPEC
from toolcell_workers.engine.stream import AttachReader, AttachStream
from toolcell_workers.sandbox.sandbox import Sandbox, StaleError
from toolcell_workers.secrets import Secrets

LIMIT = 64
frames = st.lists(st.tuples(st.sampled_from(Kind), st.binary(max_size=LIMIT)))
sizes = st.lists(st.integers(1, 40), min_size=1)


def multiplexed(data, source=1):
    return struct.pack("!B3xI", source, len(data)) + data


def chunks(data, sizes):
    position = 0
    for size in itertools.cycle(sizes):
        if position >= len(data):
            return
        yield data[position : position + size]
        position += size


def read_all(reader, pieces):
    for piece in pieces:
        reader.feed(piece)
        yield from iter(reader.take, None)


def converse(data):
    """The result of a call to a sandbox that says `data` and hangs up."""
    ours, theirs = socket.socketpair()
    with ours, theirs, patch.object(postmortem, "outside_cause_of_end", return_value=None):
        theirs.sendall(multiplexed(data))
        theirs.shutdown(socket.SHUT_WR)
        containers = Mock(**{"ran_out_of_memory.return_value": False})
        sandbox = Sandbox(
            containers, SimpleNamespace(name="", stream=AttachStream(ours, ours.close)), DEFAULT_SPEC, None
        )
        attempt = Attempt(Mock(stopped=threading.Event(), session=None))
        run = sandbox.call(Invocation(1), attempt, Secrets(()))
        return run.result, run


@given(frames, sizes, sizes)
def test_frames_survive_any_chunking_and_any_noise_on_stderr(sent, by_docker, by_network):
    stdout = b"".join(encode(*frame) for frame in sent)
    stream = b"".join(multiplexed(chunk) + multiplexed(b"noise", 2) for chunk in chunks(stdout, by_docker))

    assert list(read_all(AttachReader(LIMIT), chunks(stream, by_network))) == sent


@given(
    st.lists(st.sampled_from([0, 7, 2**16, 2**16 + 1, 200_000]), max_size=4),
    st.lists(st.sampled_from([1, 4, 2**16, 500_000])).map(lambda sizes: [*sizes, 30_000]),
)
def test_large_frames_survive_any_chunking_among_small_ones(lengths, by_network):
    sent = [(Kind.ANSWER, random.Random(place).randbytes(length)) for place, length in enumerate(lengths)]
    stream = b"".join(piece for kind, data in sent for piece in encode_pieces(kind, data[:3], data[3:]))

    assert list(read_all(AttachReader(), chunks(multiplexed(stream), by_network))) == sent


@given(st.lists(st.one_of(st.binary(), st.binary().map(multiplexed))), sizes)
def test_any_bytes_give_frames_within_the_limit_or_a_frame_error(pieces, by_network):
    with suppress(FrameError):
        for kind, payload in read_all(AttachReader(LIMIT), chunks(b"".join(pieces), by_network)):
            assert isinstance(kind, Kind) and len(payload) <= LIMIT


@given(st.integers(LIMIT + 1, 2**32 - 1))
def test_an_oversized_frame_is_refused_by_its_header(size):
    with pytest.raises(FrameTooLargeError):
        list(read_all(AttachReader(LIMIT), [multiplexed(HEADER.pack(Kind.ANSWER, size))]))


@pytest.mark.parametrize("source", [1, 2])
def test_an_endless_chunk_is_read_in_bounded_memory(source):
    piece = encode(Kind.SPANS, bytes(60_000))
    pieces = itertools.chain([struct.pack("!B3xI", source, 2**32 - 1)], itertools.repeat(piece, 1000))
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_all(AttachReader(), pieces))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert count == (1000 if source == 1 else 0)
    assert peak_bytes < 5_000_000


@given(frames, st.binary(max_size=20))
def test_whatever_a_sandbox_says_in_a_call_the_result_can_be_stored(said, rubbish):
    with suppress(StaleError):
        result, _ = converse(b"".join(encode(*frame) for frame in said) + rubbish)
        assert CallResult.model_validate_json(result.model_dump_json()).error == result.error


def test_a_sandbox_that_prints_past_the_cut_is_given_up():
    result, run = converse(encode(Kind.STDOUT, bytes(MAX_PRINT_BYTES)) + encode(Kind.STDOUT, b"!"))

    assert (result.error.kind, len(result.stdout), run.reusable) == ("crashed", MAX_PRINT_BYTES, False)


def test_a_sandbox_that_trickles_for_ever_meets_the_deadline():
    ours, theirs = socket.socketpair()

    def trickle():
        with suppress(OSError):
            while True:
                theirs.sendall(multiplexed(b"noise", 2))

    with ours, theirs, pytest.raises(TimeoutError):
        threading.Thread(target=trickle, daemon=True).start()
        AttachStream(ours, ours.close).receive(Countdown(0.05))
