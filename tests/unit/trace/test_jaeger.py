from contextlib import ExitStack

import pytest

from toolcell.stack.jaeger import PROGRAM, start_jaeger
from toolcell_runtime.settings import Settings


@pytest.mark.parametrize("has_program", [True, False])
def test_the_exporter_is_suggested_if_it_is_all_that_the_program_lacks(has_program, tmp_path, monkeypatch):
    if has_program:
        (tmp_path / PROGRAM).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("toolcell.stack.jaeger._OWN_COLLECTOR", ())
    monkeypatch.setattr("toolcell.stack.jaeger.entry_points", lambda **_: [])

    why = start_jaeger(Settings(), ExitStack()).why_absent

    assert "docker pull" in why
    assert ("pip install opentelemetry-exporter-zipkin-json" in why) == has_program
