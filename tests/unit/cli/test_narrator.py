import random
from types import SimpleNamespace

import pytest

from toolcell.cli.follow import follow
from toolcell.cli.narrator import Narrator
from toolcell_proto.calls import CallResult
from toolcell_proto.events import ToolCalled, ToolFinished, ToolOutput


@pytest.fixture
def told(capsys):
    def told(*events):
        narrator = Narrator(lambda *_: [])
        for event in events:
            narrator.show(event)
        return capsys.readouterr().err.splitlines()

    return told


def printed(text, call_id="j.1.0", stream="stdout"):
    return ToolOutput(call_id=call_id, stream=stream, text=text)


def finished(call_id="j.1.0", **result):
    return ToolFinished(call_id=call_id, name="f", result=CallResult(**{"output": "ok"} | result))


@pytest.mark.parametrize("seed", range(20))
def test_lines_are_whole_however_the_prints_were_cut(told, seed):
    text = "total=1234\r\n\n10%\r20%\r  last"
    cuts = sorted(random.Random(seed).sample(range(len(text) + 1), 8))
    pieces = [printed(text[start:end]) for start, end in zip([0, *cuts], cuts, strict=False)]

    lines = [f"  | {line}" for line in ("total=1234", "", "10%", "20%", "  last")]
    assert told(*pieces, finished(stdout=text)) == [*lines, "< f: ok"]


def test_calls_and_streams_that_print_at_once_keep_their_own_lines(told):
    starts = [printed("a"), printed("b", "j.1.1"), printed("c", stream="stderr")]
    ends = [printed("B\n", "j.1.1"), printed("A\n"), printed("C\n", stream="stderr")]
    assert told(*starts, *ends) == ["  | bB", "  | aA", "  | cC"]


def test_an_unended_line_is_shown_though_the_result_lacks_it(told):
    assert told(printed("half"), finished()) == ["  | half", "< f: ok"]


def test_an_unended_line_is_shown_when_following_is_interrupted(capsys):
    def events(_):
        yield printed("ha")
        yield printed("lf")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        follow(SimpleNamespace(events=events))
    assert capsys.readouterr().err == "  | half\n"


def test_arguments_and_results_keep_their_spaces(told):
    called = ToolCalled(call_id="j.1.0", name="f", arguments={"code": "if a:\n    b"})
    assert told(called, finished(output=["a    b"]), finished(output="c  d\n\n  e\n")) == [
        r'> f({"code": "if a:\n    b"})',
        '< f: ["a    b"]',
        "< f: c  d e",
    ]
