"""`tools.map`: results in order, from any iterator, with a bounded number of calls ahead."""

import asyncio
import itertools
import threading

import pandas as pd
import pytest

from tests.support.stack import eventually
from toolcell import AsyncClient, KeyClashError, QuotaError, UsageError
from toolcell.client import mapping
from toolcell.client.pending import PendingWork
from toolcell_runtime.ledger.script import key

LOOK = """
import time
from pathlib import Path
from toolcell import Permissions, tool

@tool(permissions=Permissions(filesystem="read"))
def look(seconds: float = 0) -> str:
    time.sleep(seconds)
    return Path("letter").read_text()
"""


def sums(numbers):
    return ({"a": number, "b": 0} for number in numbers)


def work(stack):
    return set(stack.redis.connection.keys(key("work", "*")))


def test_results_come_in_order_with_failures_in_their_places(tools):
    arguments = [{"value": 0, "seconds": 0.2}, '{"value": 1}', {"value": object()}, {"no": 1}, None]
    results = list(tools.map("reflect", arguments, context={"user": "ada"}))

    assert [result.output["value"] if result.ok else result.error.kind for result in results] == [
        *(0, 1, "invalid_arguments", "invalid_arguments", None)
    ]
    assert results[0].output["context"] == {"user": "ada"}
    assert list(tools.map("add", [])) == []


def test_an_endless_input_is_read_only_a_little_ahead_and_with_no_thread_for_each_call(tools):
    numbers, threads = itertools.count(), threading.active_count()
    for position, result in enumerate(itertools.islice(tools.map("add", sums(numbers), ahead=20), 60)):
        assert (result.output, threading.active_count() <= threads + 1) == (position, True)
    assert next(numbers) <= 60 + 20


def test_large_arguments_are_bounded_by_their_bytes(tools, monkeypatch):
    monkeypatch.setattr(mapping, "_BYTES_AHEAD", 300_000)
    numbers = itertools.count()
    arguments = ({"value": "x" * 100_000, "seconds": 0.3 * (number == 0)} for number in numbers)

    assert len(next(tools.map("reflect", arguments)).output["value"]) == 100_000
    assert next(numbers) == 3


def test_later_calls_run_while_the_first_is_slow_and_an_exception_cancels_it(stack, tools):
    before = work(stack)

    def arguments():
        yield {"seconds": 50}
        yield from [{}] * 30
        eventually(lambda: len(work(stack) - before) == 1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        next(tools.map("reflect", arguments()))
    assert work(stack) <= before


def test_leaving_the_loop_cancels_what_is_unfinished(stack, tools):
    before = work(stack)
    for _ in tools.map("reflect", [{"seconds": 0.3}, *[{"seconds": 50}] * 20]):
        assert work(stack) - before
        break
    assert work(stack) <= before


def test_an_error_in_the_input_is_raised_after_the_earlier_results(tools):
    outputs = []
    with pytest.raises(ZeroDivisionError):
        outputs.extend(result.output for result in tools.map("add", sums(6 // n for n in (3, 2, 1, 0, 1))))
    assert outputs == [2, 3, 6]


def test_a_map_with_a_key_goes_on_where_it_stopped(tools):
    first = list(tools.map("add", sums([1, 2]), key="sums"))
    again = list(tools.map("add", sums([1, 2, 2]), key="sums"))

    assert again[:2] == first
    assert again[2].trace_id != again[1].trace_id
    with pytest.raises(KeyClashError):
        list(tools.map("add", sums([1, 3]), key="sums"))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"a": 1}, {}, "many calls"),
        ("{}", {}, "many calls"),
        (3, {}, "many calls"),
        ([], {"ahead": 0}, "above 0"),
    ],
)
def test_a_mistake_is_explained(tools, arguments, options, message):
    with pytest.raises(UsageError, match=message):
        list(tools.map("add", arguments, **options))


def test_an_async_input_that_waits_does_not_hold_back_a_result(stack, all_tools):
    async def main():
        answers = asyncio.Queue()

        async def arguments():
            yield {"a": 1, "b": 1}
            while (last := await answers.get()) < 16:
                yield {"a": last, "b": last}
            for each in sums(range(40)):
                yield each
            raise LookupError

        async with AsyncClient(settings=stack.settings()) as client:
            tools, outputs = await client.toolset(all_tools.id), []
            with pytest.raises(LookupError):
                async for result in tools.map("add", arguments()):
                    outputs.append(result.output)
                    answers.put_nowait(result.output)
            return outputs

    assert asyncio.run(asyncio.wait_for(main(), 60)) == [2, 4, 8, 16, *range(40)]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.slow
def test_an_input_that_changes_the_workspace_does_not_overtake_its_earlier_calls(stack, tmp_path, is_async):
    (path := tmp_path / "look.py").write_text(LOOK)

    def in_order():
        tools, workspace = client.load(path, allow=["filesystem"]), client.workspace()

        def arguments():
            for letter in "ABC":
                workspace.write("letter", letter)
                yield from [{}] * 31

        return list(tools.map("look", arguments(), workspace=workspace))

    async def in_async_order():
        async with AsyncClient(settings=stack.settings()) as client:
            tools, workspace = await client.load(path, allow=["filesystem"]), await client.workspace()

            async def arguments():
                for letter in "ABC":
                    await workspace.write("letter", letter)
                    for place in range(31):
                        yield {"seconds": 0.1 * (place == 28)}

            return [each async for each in tools.map("look", arguments(), workspace=workspace, ahead=2)]

    client = stack.client()
    results = asyncio.run(in_async_order()) if is_async else in_order()
    assert "".join(result.output for result in results) == "A" * 31 + "B" * 31 + "C" * 31


@pytest.fixture
def waiting_input(monkeypatch):
    """Slow calls and then a last one, after which it waits for that to be accepted."""
    is_accepted, watch = threading.Event(), PendingWork.watch

    def note(call):
        watch(call)
        if "last" in getattr(call.work, "arguments", ""):
            is_accepted.set()

    def arguments():
        yield from [{"seconds": 0.1}] * 20
        yield {"value": "last"}
        assert is_accepted.wait(30)

    monkeypatch.setattr(PendingWork, "watch", note)
    return arguments()


def test_a_plain_input_of_an_async_client_may_wait_for_the_call_that_it_gave(stack, all_tools, waiting_input):
    async def main():
        async with AsyncClient(settings=stack.settings()) as client:
            tools = await client.toolset(all_tools.id)
            return [result.ok async for result in tools.map("reflect", waiting_input)]

    assert asyncio.run(main()) == [True] * 21


def test_an_input_may_wait_for_a_call_that_was_refused_at_first(tools, waiting_input, monkeypatch):
    submit, refusals = PendingWork.submit, [QuotaError("Too many calls.")] * 2

    async def refuse_twice(call, **options):
        if "last" in call.work.arguments and refusals:
            raise refusals.pop()
        await submit(call, **options)

    monkeypatch.setattr(PendingWork, "submit", refuse_twice)
    assert [result.ok for result in tools.map("reflect", waiting_input)] == [True] * 21


def test_rows_of_a_frame_are_sent_or_refused_with_the_remedy(tools):
    frame = pd.DataFrame({"a": [1, 2], "b": [1, None]})
    whole, missing = tools.map("add", frame.to_dict("records"))

    assert (whole.output, "Pass None" in missing.error.message) == (2, True)
    assert tools.call("reflect", {"value": [frame.a[0], "NaN"]}).output["value"] == [1, "NaN"]
    with pytest.raises(UsageError, match="records"):
        next(tools.map("add", frame))
