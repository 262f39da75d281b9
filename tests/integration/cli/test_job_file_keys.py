import json

import pytest


@pytest.fixture(scope="module")
def stack(start_module_stack):
    return start_module_stack(workers=0, orchestrators=0)


@pytest.mark.slow
def test_each_group_has_its_own_keys_and_refuses_another_request_for_one(stack, tmp_path):
    def submit(group, model):
        return stack.cli("submit", "--jsonl", path, "--group", group, "--model", model, "--json")

    (path := tmp_path / "jobs.jsonl").write_text('{"prompt": "One.", "key": "row-1"}\n')
    for group, model in (("first", "openai:one"), ("second", "openai:two")):
        assert json.loads(submit(group, model).stdout)["submitted"] == 1

    path.write_text('{"prompt": "One.", "key": "row-1"}\n"New."\n')
    clash = submit("first", "openai:two")
    assert (clash.returncode, len(stack.client().jobs(group="first"))) == (2, 2)
    assert "differs in its model" in clash.stdout


def test_a_line_whose_file_was_edited_is_refused_by_its_number(stack, tmp_path):
    (path := tmp_path / "jobs.jsonl").write_text('"One."\n\n{"prompt": "Two.", "files": ["a.txt"]}\n')
    for content in ("old", "new"):
        (tmp_path / "a.txt").write_text(content)
        ran = stack.cli("submit", "--jsonl", path, "--group", "g", "--model", "openai:one")

    assert ran.returncode == 2
    assert "Submitted 0 jobs to g, and refused 1 line. Line 3 was submitted before as job " in ran.stderr
    assert "differs in its files" in ran.stderr
