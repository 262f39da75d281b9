from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from typer.testing import CliRunner

from toolcell.cli.app import build_app
from toolcell.cli.attending import explain_requests
from toolcell.cli.narrator import Narrator
from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.events import ToolFinished, ToolRequested
from toolcell_proto.sessions import Lost

NOTICE = "The file a.txt was not kept."
LOST = Lost(variables=("df",), message="The variable df is gone.")
LONG = "x" * 1000

results = pytest.mark.parametrize(
    "result",
    [
        result.model_copy(update={"notices": (NOTICE,), "lost": LOST})
        for result in (CallResult(output=LONG), CallResult.failure(ErrorKind.TIMEOUT, LONG))
    ],
    ids=["success", "failure"],
)


@results
def test_call_shows_notices_apart_from_the_result(result, monkeypatch):
    client = MagicMock()
    client.__enter__().load_tools.return_value = [SimpleNamespace(call=lambda *_, **__: result)]
    monkeypatch.setattr("toolcell.cli.tools.open_client", lambda **_: client)
    called = CliRunner().invoke(build_app(), ["call", "a.py", "f"])
    assert called.stdout == (f"{LONG}\n" if result.ok else "")
    assert NOTICE in called.stderr and LOST.message in called.stderr


@results
def test_following_a_job_shows_notices_however_long_the_result(result, capsys):
    event = ToolFinished.model_construct(call_id="1", name="f", result=result)
    Narrator(lambda *_: []).show(event)
    shown = capsys.readouterr().err
    assert NOTICE in shown and LOST.message in shown


def test_a_request_for_an_answer_shows_characters_that_cannot_be_seen(capsys):
    explain_requests([ToolRequested.model_construct(call_id="1", name="f", arguments={"to": "ad\u2060min"})])
    assert "\u2060" not in capsys.readouterr().err
