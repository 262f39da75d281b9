"""schemathesis against the published document, with ids of real things so that it gets past the look-ups."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import TOKENS

HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    # Each of these would start a sandbox, or delete what the other routes need.
    if case.operation.label == "POST /v1/sessions":
        case.body = {**case.body, "workspace": "missing"} if isinstance(case.body, dict) else []
        case.media_type = "application/json"
    elif case.method == "DELETE" and "{path}" not in case.path or case.path.endswith("/fork"):
        case.path_parameters = dict.fromkeys(case.path_parameters or (), "0" * 20)
    elif "{session_id}" in case.path and isinstance(case.body, dict):
        case.body["timeout"] = 5
        # Random text must not be run.
        case.body |= {name: "1" for name in ("code", "command") if case.body.get(name)}
    # No provider is ever asked, and no package or image fetched.
    if isinstance(case.body, dict):
        case.body.pop("code_tools", None)
        case.body.pop("image", None)
        if isinstance(case.body.get("model"), str):
            case.body["model"] = "scripted:" + case.body["model"]
        if isinstance(case.body.get("model"), dict):
            case.body["model"].pop("delay", None)
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_schemathesis_finds_no_server_error(server, bakery, session, tmp_path):
    workspace = bakery.upload_files({"a.txt": b"a"})
    job = bakery.submit(("add", {"a": 1, "b": 2}), "{{result}}", workspace=workspace)
    bakery.wait_for(job, "result")  # So that its stream ends.
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schemathesis.toml").write_text(
        f'hooks = "hooks"\n[parameters]\njob_id = "{job}"\nsession_id = "{session["id"]}"\n'
        f'toolset_id = "{bakery.shop}"\nworkspace_id = "{workspace}"'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    ran = subprocess.run(
        [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"),
            *(
                f"--header=Authorization: Bearer {TOKENS['bakery']}",
                f"--checks={checks}",
                "--phases=coverage,fuzzing",
                "--exclude-path=/v1/changes",  # It never ends.
            ),
            *(
                "--max-examples=150",
                "--seed=1",
                "--suppress-health-check=all",
                "--request-timeout=120",
            ),
        ],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path), "NO_PROXY": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    print(ran.stdout)
