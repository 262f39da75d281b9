import json
from unittest.mock import MagicMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcell import UsageError
from toolcell.cli.bulk import submit_lines
from toolcell.cli.job_lines import read_lines
from toolcell_proto.jobs import JobStatus


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("jobs") / "jobs.jsonl"

    def read(content, group="group"):
        path.write_bytes(content)
        return list(read_lines(path, group).values())

    return read


@given(
    st.lists(st.text().filter(str.strip), min_size=1), st.sampled_from(["\n", "\r\n", "\n \n"]), st.booleans()
)
def test_prompts_survive_however_the_file_was_saved(read, prompts, newline, marked):
    text = newline.join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts)
    lines = read(text.encode("utf-8-sig" if marked else "utf-8"))

    assert [line.prompt for line in lines] == prompts
    assert len({line.key for line in lines}) == len(prompts)


@given(st.binary())
def test_any_bytes_are_jobs_or_a_clear_error(read, content):
    try:
        assert read(content)
    except UsageError as error:
        assert "jobs.jsonl" in str(error)


def test_a_lines_key_follows_its_content_and_group_but_not_its_place(read):
    [first], [_, moved] = read(b'"a"'), read(b'"b"\n{"prompt":"a"}')
    assert first.key == moved.key != read(b'"a"', "other")[0].key


def test_a_lines_own_metadata_is_joined_by_its_other_fields(read):
    lines = read(b'{"prompt": "a", "metadata": {"row": 1}, "expected": 2}\n{"prompt": "b", "metadata": "x"}')
    assert [line.metadata for line in lines] == [{"row": 1, "expected": 2}, {"metadata": "x"}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a",}', "not one whole JSON value"),
        (b'["a"]', "a JSON string, or an object"),
        (b'{"prompt": ""}', "must be some text"),
        (b'{"prompt": "b", "key": "k"}', "earlier line has the key"),
        (b'{"prompt": "a", "files": ["gone.csv"]}', "no file"),
        (b'{"prompt": "a", "files": ["%s"]}' % (b"x" * 5000), "no file"),
        (b'{"prompt": "a", "files": [""]}', "an empty path"),
        ('"café"'.encode("cp1252"), "Save the file as UTF-8"),
        (b'{"prompt": "a", "context": {"n": NaN}}', "not one whole JSON value"),
        (b"[" * 100_000, "not one whole JSON value"),
        (b'{"prompt": "a", "row": 1, "metadata": {"row": 2}}', "'row' is both"),
    ],
    ids=[
        "comma",
        "array",
        "empty",
        "key",
        "file",
        "long path",
        "no path",
        "encoding",
        "nan",
        "deep",
        "twice",
    ],
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(UsageError, match=f"line 2: .*{message}"):
        read(b'{"prompt": "a", "key": "k"}\n' + line)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_in_utf_16_gets_the_remedy(read, encoding):
    with pytest.raises(UsageError, match="Save the file as UTF-8"):
        read('{"prompt": "a"}\r\n'.encode(encoding))


def test_too_many_lines_are_refused_before_any_is_parsed(read):
    with pytest.raises(UsageError, match="over 1,000,000 jobs"):
        read(b"{\n" * 1_000_001)


@pytest.mark.parametrize("status", [JobStatus.SUCCEEDED, JobStatus.QUEUED])
def test_submitting_again_says_how_to_run_a_group_only_if_it_is_unfinished(read, status, monkeypatch):
    client = MagicMock()
    client.counts.return_value = dict.fromkeys(JobStatus, 0) | {status: 1}
    monkeypatch.setattr("toolcell.cli.bulk.Client", MagicMock())

    submit_lines(client, MagicMock(), dict(enumerate(read(b'"a"'), 1)), "g", (), None, json=False)

    assert client.note_if_nothing_runs.called != status.finished
