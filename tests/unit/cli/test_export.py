import json
import os
from pathlib import Path

import pytest

from toolcell import UnavailableError
from toolcell.cli.export import export_results

RECORD = {"job_id": "1", "status": "succeeded", "prompt": "Hi."}


@pytest.mark.parametrize("failure", [UnavailableError, KeyboardInterrupt])
@pytest.mark.parametrize("earlier", [{}, {"results.jsonl": "precious"}])
def test_an_export_that_fails_leaves_the_folder_as_it_was(tmp_path, failure, earlier):
    def records():
        yield RECORD
        raise failure

    for name, text in earlier.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(failure):
        export_results(records(), tmp_path / "results.jsonl", json=False)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == earlier


def test_an_export_follows_a_link_and_keeps_the_files_mode(tmp_path):
    (file := tmp_path / "results.jsonl").touch(0o600)
    (link := tmp_path / "latest").symlink_to(file)
    export_results([RECORD], link, json=False)
    assert (json.loads(file.read_text()), file.stat().st_mode & 0o777) == (RECORD, 0o600)


def test_an_export_can_go_to_a_pipe():
    reading, writing = os.pipe()
    with os.fdopen(reading) as pipe, os.fdopen(writing, "w"):
        export_results([RECORD], Path(f"/dev/fd/{writing}"), json=False)
        assert json.loads(pipe.readline()) == RECORD
