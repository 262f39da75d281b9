"""A Redis with a replica: what waits for it, and what happens when it takes over."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.components import free_port
from tests.support.replication import SENTINEL_PASSWORD, SERVICE, ProxiedPair, SentinelGroup
from tests.support.stack import eventually
from toolcell import Agent, Client, ScriptedModel, UnavailableError
from toolcell_runtime.ledger.connection import AsyncConnection, BlockingConnection, identify
from toolcell_runtime.ledger.script import key
from toolcell_runtime.settings import Settings


@pytest.fixture(scope="module")
def group(tmp_path_factory):
    group = SentinelGroup(tmp_path_factory.mktemp("sentinels"))
    yield group
    group.kill()


@pytest.fixture(scope="module")
def fleet(start_module_stack, effects, group):
    return start_module_stack(env={**effects.env, "TOOLCELL_LEASE_SECONDS": "3"}, redis=group)


@pytest.fixture
def threads():
    threads = ThreadPoolExecutor(20)
    yield threads
    threads.shutdown(wait=False)


def wait_until_missed_twice(group):
    """Until the primary has been told twice that its replica did not answer."""
    missing = key("replicas", "missing")
    eventually(lambda: group.connection.exists(missing))
    eventually(lambda: 0 < group.connection.pttl(missing) < 4800)
    eventually(lambda: group.connection.pttl(missing) > 4800)


@pytest.mark.slow
def test_a_frozen_primary_is_left_by_calls_blocking_reads_and_celery(fleet, group, tools, effects, threads):
    group.wait_until_ready()
    patient = f"{group.url}&socket_timeout=600"
    read = threads.submit(BlockingConnection(patient).execute, ("BLPOP", "one", 0))
    async_read = threads.submit(asyncio.run, AsyncConnection(patient).send(("BLPOP", "other", 0)))
    call = threads.submit(tools.call, "post", {"seconds": 3})
    eventually(lambda: effects.total)

    def while_it_is_frozen():
        group.connection.rpush("one", 1)
        group.connection.rpush("other", 2)
        assert (read.result(60), async_read.result(60)) == ([b"one", b"1"], [b"other", b"2"])
        assert call.result(60).ok
        assert tools.call("post").ok  # The new primary has no replica.

    group.freeze_primary(while_it_is_frozen)
    assert (list(effects.counts.values()), len(fleet.workers), len(fleet.orchestrators)) == ([1, 1], 1, 1)


@pytest.mark.slow
def test_doctor_and_celerys_commands_find_the_primary_past_a_dead_sentinel(fleet, group):
    env = {**fleet.env, "TOOLCELL_REDIS_URL": group.url.replace("@", f"@127.0.0.1:{free_port()},")}
    group.wait_until_ready()
    doctor = fleet.cli("doctor", env=env)
    assert (doctor.returncode, "waits for 1 replica" in doctor.stdout) == (0, True), doctor.stdout
    command = [sys.executable, "-m", "celery", "-A", "toolcell.celery_app", "status", "--timeout=5"]
    status = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=120)
    assert ("2 nodes online" in status.stdout, status.stderr) == (True, "")


def test_each_mistake_in_a_sentinel_url_has_its_remedy(group):
    first = f"127.0.0.1:{group.sentinels[0].port}"
    for url, remedy in {
        group.url.replace(SENTINEL_PASSWORD, "wrong"): r"\?sentinel_password=",
        group.url.partition("?")[0]: r"\?sentinel_password=",
        group.url.replace(":shared@", ":wrong@"): "refused the password. Check",
        group.url.replace(SERVICE, "other"): "no service 'other'",
        f"redis+sentinel://127.0.0.1:{free_port()}/{SERVICE}": "no Sentinel answers",
        f"redis+sentinel://127.0.0.1:{group.primary.port}/x?sentinel_password=shared": "Sentinels' own ports",
        f"redis://:{SENTINEL_PASSWORD}@{first}": r"is a Sentinel. Write its URL as redis\+sentinel",
    }.items():
        with pytest.raises(UnavailableError, match=remedy) as refusal:
            Client(settings=Settings(redis_url=url))
        assert "shared" not in str(refusal.value)
        assert SENTINEL_PASSWORD not in str(refusal.value)


def test_a_sentinels_user_needs_three_commands_and_its_answer_outlasts_it(group):
    rules = ("+sentinel|master", "+sentinel|get-master-addr-by-name", "+sentinel|ckquorum")
    for sentinel in group.sentinels:
        sentinel.connection.execute_command("ACL", "SETUSER", "asker", "on", ">secret", *rules)
    url = group.url.replace(SENTINEL_PASSWORD, "secret&sentinel_username=asker")
    assert identify(url)

    for sentinel in group.sentinels:
        sentinel.connection.execute_command("ACL", "DELUSER", "asker")
    eventually(lambda: identify(url) and group.sentinels[0].connection.acl_log())


def test_nothing_begins_or_returns_until_the_replica_has_it(fleet, group, client, tools, effects, threads):
    group.wait_until_ready()
    group.replica.process.send_signal(signal.SIGSTOP)
    try:
        call = threads.submit(tools.call, "post")
        submission = threads.submit(client.submit, Agent(ScriptedModel("Hello.")), "Hi.")
        eventually(lambda: group.connection.keys(key("job", "*")))
        wait_until_missed_twice(group)
        assert (effects.total, submission.done()) == (0, False)
    finally:
        group.replica.process.send_signal(signal.SIGCONT)
    assert (call.result(60).ok, submission.result(60).result(60).text, effects.total) == (True, "Hello.", 1)


@pytest.mark.slow
def test_a_primary_goes_on_without_its_replica_only_if_most_sentinels_are_with_it(
    fleet, group, tools, effects, threads
):
    group.wait_until_ready()
    others = [each.process for each in group.sentinels[1:]]
    for process in (*others, group.replica.process):
        process.send_signal(signal.SIGSTOP)
    try:
        call = threads.submit(tools.call, "post")
        harmless = [threads.submit(tools.call, "echo") for _ in range(7)]
        since = int(eventually(lambda: group.connection.get(key("replicas", "missing"))))
        eventually(lambda: group.connection.time()[0] * 1000 - since > 15_000)  # Over twice the timeout.
        assert effects.total == 0
        for process in others:
            process.send_signal(signal.SIGCONT)
        assert (call.result(60).ok, effects.total) == (True, 1)
        assert {(each.result(60).ok, each.result().attempts) for each in harmless} == {(True, 1)}
    finally:
        for process in (*others, group.replica.process):
            process.send_signal(signal.SIGCONT)


@pytest.mark.slow
def test_a_planned_failover_behind_a_proxy_ends_no_role_and_no_call(start_stack, effects, threads, tmp_path):
    pair = ProxiedPair(tmp_path)
    stack = start_stack(env=effects.env, redis=pair)
    client = stack.client()
    tools = effects.load_tools(client, tmp_path)
    effects.counts.clear()
    job = client.submit(Agent(ScriptedModel(("post", {"seconds": 1}), "Done."), tools=[tools]), "Go.")
    call = threads.submit(tools.call, "post", {"seconds": 1})
    eventually(lambda: effects.total == 2)

    pair.fail_over()

    assert (call.result(60).ok, job.result(60).text, tools.call("post").ok) == (True, "Done.", True)
    assert [event.result.ok for event in job.history() if event.type == "tool_result"] == [True]
    assert (list(effects.counts.values()), len(stack.workers), len(stack.orchestrators)) == ([1, 1, 1], 1, 1)
    with pytest.raises(UnavailableError, match=r"is a replica\. Put its primary in"):
        Client(settings=Settings(redis_url=pair.replica.url))


@pytest.mark.slow
def test_a_frozen_primary_is_left_over_tls(start_stack, tmp_path, threads):
    group = SentinelGroup(tmp_path, has_tls=True)
    stack = start_stack(workers=0, redis=group)
    client, agent = stack.client(), Agent(ScriptedModel("Hello."))
    with pytest.raises(UnavailableError, match="certificate verify failed"):
        Client(settings=Settings(redis_url=group.url.partition("&ssl_")[0]))
    group.wait_until_ready()
    patient, wait = f"{group.url}&socket_timeout=600", ("BLPOP", "list", 0)
    reads = [
        threads.submit(BlockingConnection(patient).execute, wait),
        threads.submit(asyncio.run, AsyncConnection(patient).send(wait)),
    ]
    eventually(lambda: sum(each["cmd"] == "blpop" for each in group.connection.client_list()) == 2)

    def while_it_is_frozen():
        group.connection.rpush("list", 1, 1)
        assert [read.result(60) for read in reads] == [[b"list", b"1"]] * 2
        assert client.submit(agent, "Hi.").result(60).text == "Hello."

    group.freeze_primary(while_it_is_frozen)
