"""What an earlier release stored opens whole, and what a later one stored is refused.

A fixture lists the Redis commands and the store's files that make up one format. It is never regenerated.
"""

import base64
import gzip
import json
from pathlib import Path

import jsonschema
import pytest

from toolcell import Agent, KeyClashError, ScriptedModel, UnavailableError
from toolcell_proto.calls import CallResult
from toolcell_proto.schemas import json_schemas
from toolcell_runtime.ledger.script import key

FORMAT_1 = [json.loads(line) for line in (Path(__file__).parent / "stored/format_1.jsonl").open("rb")]


def as_bytes(value):
    return value.encode() if isinstance(value, str) else base64.b64decode(value["base64"])


def restore(stack, records):
    for record in records:
        if "redis" in record:
            stack.redis.connection.execute_command(record["redis"][0], *map(as_bytes, record["redis"][1:]))
        else:
            path = stack.folder / "home/store" / record["file"]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(as_bytes(record["content"]))


def test_format_1_is_read_back_and_its_unfinished_jobs_finish(start_stack):
    stack = start_stack(env={"TOOLCELL_RETENTION_SECONDS": str(10**10)}, workers=0, orchestrators=0)
    restore(stack, FORMAT_1)
    client = stack.client()
    queued, calling, waiting, finished = client.jobs(group="stored")

    assert [job.status for job in (queued, calling, waiting)] == ["queued", "running", "waiting"]
    assert (finished.result().text, finished.files.read("notes.txt")) == ("one two", b"one two")
    [saved] = stack.redis.connection.keys(key("toolset", "*"))
    tools = client.toolset(saved.decode().rpartition("/")[2])
    assert saved.decode().endswith(tools.id)
    again = {"agent": Agent(finished.spec().agent.model, tools=[tools]), "key": "finished", "group": "stored"}
    for scope in ("tenant", "group"):
        assert client.submit(prompt="Finished.", key_scope=scope, **again).id == finished.id
    with pytest.raises(KeyClashError, match="differs in its prompt"):
        client.submit(prompt="Another.", **again)

    stack.start_role("worker", wait=False)
    stack.start_role("orchestrator")
    waiting.approve(waiting.pending[0].call_id)
    later = client.submit(Agent(ScriptedModel("{{result}}!")), "Go on.", after=finished)
    answers = [job.result(90).text for job in (queued, calling, waiting, later)]
    assert answers == ["new two", "zero two", "one three, signed lease", "one two!"]

    replayed = tools.call("sign", {"name": "second"}, key="direct", approved=True)
    assert (replayed.output, "an earlier toolcell" in replayed.for_model()) == ("signed first", True)


@pytest.mark.parametrize("format", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_jobs_whose_roles_were_killed_finish_after_the_upgrade(start_stack, format):
    """The fixture has a conversation, and jobs in a request, in a call, at an approval and in the queue."""
    stack = start_stack(env={"TOOLCELL_RETENTION_SECONDS": str(10**10)}, workers=0, orchestrators=0)
    with gzip.open(Path(__file__).parent / f"stored/format_{format}_interrupted.jsonl.gz") as lines:
        restore(stack, map(json.loads, lines))
    for timetable in (key("roles"), key("leases")):  # They have run out, whatever this machine's clock says.
        stack.redis.connection.zadd(
            timetable, dict.fromkeys(stack.redis.connection.zrange(timetable, 0, -1), 0)
        )
    stack.start_role("worker", wait=False)
    stack.start_role("orchestrator")
    client, large = stack.client(), "x" * 17_000
    jobs = client.jobs()[::-1]
    jobs[4].approve(jobs[4].pending[0].call_id)

    answers = [large * 2, "second", "continued mid-model", large * 2, "signed 17000", large]
    assert [job.result(90).text for job in jobs] == answers
    later = client.submit(Agent(ScriptedModel("{{results[0]}}")), "Go on.", after=jobs[2]).result(90)
    assert (later.text, len(later.messages)) == (large * 2, 10)


def test_stored_events_fit_their_published_schema():
    events = [json.loads(row["redis"][-1]) for row in FORMAT_1 if row.get("redis", [""])[0] == "XADD"]
    validator = jsonschema.Draft202012Validator(json_schemas()["Event"])

    assert len(events) > 10
    assert all(map(validator.is_valid, events))
    assert not validator.is_valid({"type": "tool_result"})


def test_a_ledger_is_not_upgraded_while_roles_of_format_1_are_running(ledger):
    old = ledger.worker()
    ledger.redis.set(key("format"), 1)
    with pytest.raises(UnavailableError, match=r"older toolcell.*Stop them all"):
        ledger.submit_job()

    ledger.make_due("roles", old.id)
    ledger.submit_job()
    assert ledger.redis.get(key("format")) == b"3"


def test_writers_that_format_1_queued_take_turns(ledger):
    ledger.client().create_workspace("files", "v0")
    for id in [ledger.submit_call() for _ in range(2)]:
        ledger.redis.hdel(key("work", id), "stack")
        ledger.redis.hset(key("work", id), mapping={"site": "", "workspace": "default/files"})
    ledger.redis.set(key("format"), 1)
    worker = ledger.worker(slots=2)

    [first] = worker.take()
    first.finish(CallResult(), manifest=f"{first.manifest}+1")
    assert [lease.manifest for lease in worker.take()] == ["v0+1"]


def test_a_newer_format_is_refused_clearly(ledger):
    job = ledger.submit_job()
    ledger.redis.hset(key("job", job), "format", 4)
    with pytest.raises(UnavailableError, match=r"format 4.*Upgrade toolcell"):
        ledger.client().read_job(job)

    ledger.redis.set(key("format"), 4)
    for act in (ledger.submit_call, ledger.worker):
        with pytest.raises(UnavailableError, match="format 4"):
            act()
