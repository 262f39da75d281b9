"""A Redis that answers, and refuses: for a while, or because of how it is set up."""

import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import redis

from tests.support.components import free_port
from tests.support.stack import RedisServer, eventually
from toolcell import Agent, Client, ScriptedModel, UnavailableError
from toolcell_runtime.ledger.connection import BlockingConnection
from toolcell_runtime.ledger.script import UnreachableError, key, operation, source
from toolcell_runtime.settings import Settings

pytestmark = pytest.mark.slow

MANUAL = (Path(__file__).parents[3] / "docs" / "deploying.md").read_text("utf-8")
LEAST_ACL = re.search(r"ACL SETUSER toolcell on >PASSWORD (.*)", MANUAL)[1]


def url_with(server, rules, user="limited"):
    server.connection.execute_command("ACL", "SETUSER", user, "reset", "on", ">secret", *rules.split())
    return f"redis://{user}:secret@127.0.0.1:{server.port}/1"


def celery(url, *arguments):
    command = [sys.executable, "-m", "celery", "-A", "toolcell.celery_app", *arguments]
    env = os.environ | {"TOOLCELL_REDIS_URL": url}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.fixture
def server(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.kill()


@contextmanager
def setting(server, name, value):
    before = server.connection.config_get(name)[name]
    server.connection.config_set(name, value)
    yield
    server.connection.config_set(name, before)


@contextmanager
def busy(server):
    def spin():
        with suppress(redis.ResponseError):
            redis.Redis.from_url(server.url, socket_timeout=None).eval("while true do end", 0)

    def is_busy():
        try:
            server.connection.ping()
        except redis.ResponseError:
            return True

    with setting(server, "busy-reply-threshold", 10), ThreadPoolExecutor() as threads:
        threads.submit(spin)
        eventually(is_busy)
        try:
            yield
        finally:
            server.connection.script_kill()


@contextmanager
def demoted(server):
    server.connection.replicaof("127.0.0.1", free_port())
    yield
    server.connection.replicaof("NO", "ONE")


@contextmanager
def stale(server):
    with setting(server, "replica-serve-stale-data", "no"), demoted(server):
        yield


@contextmanager
def unable_to_save(server):
    blocker = Path(server.connection.config_get("dir")["dir"], "dump.rdb")
    blocker.mkdir()
    with setting(server, "save", "3600 1000000"):
        server.connection.bgsave()
        eventually(lambda: server.connection.info()["rdb_last_bgsave_status"] == "err")
        yield
    blocker.rmdir()


@contextmanager
def loading(server):
    with setting(server, "loading-process-events-interval-bytes", 1024), ThreadPoolExecutor() as threads:
        server.connection.mset({f"ballast {n}": os.urandom(1024) for n in range(1000)})
        server.connection.config_set("key-load-delay", 2000)
        threads.submit(server.connection.execute_command, "DEBUG", "RELOAD")
        yield


TROUBLES = {
    "BUSY": busy,
    "READONLY": demoted,
    "MASTERDOWN": stale,
    "NOREPLICAS": lambda server: setting(server, "min-replicas-to-write", 1),
    "MISCONF": unable_to_save,
    "LOADING": loading,
}


@pytest.fixture(scope="module")
def fleet(start_module_stack, effects):
    """Its roles and clients have the ACL that the manual gives."""
    options = ("--enable-debug-command", "local")
    stack = start_module_stack(env=effects.env, workers=0, orchestrators=0, redis_options=options)
    stack.env["TOOLCELL_REDIS_URL"] = url_with(stack.redis, LEAST_ACL, "toolcell")
    for role in [stack.start_role(name, wait=False) for name in ("worker", "orchestrator")]:
        role.wait_until_ready()
    return stack


def test_the_manuals_acl_is_enough_for_jobs_health_and_celerys_commands(fleet, client, tools):
    agent = Agent(ScriptedModel([("post", {}), ("echo", {"text": "x" * 50_000})], "Done."), tools=[tools])
    assert client.submit(agent, "Go.").result(60).text == "Done."
    assert fleet.cli("health").returncode == 0
    worker = f"--destination={fleet.workers[0].id}@{socket.gethostname()}"
    assert "pong" in celery(fleet.env["TOOLCELL_REDIS_URL"], "inspect", "ping", "--timeout=60", worker).stdout
    refused = {entry["object"] for entry in fleet.redis.connection.acl_log(100)}
    assert refused <= {"config|get", "role"}  # toolcell tries these, and does without.


def test_the_manuals_acl_allows_every_command_of_the_ledger(server):
    url_with(server, LEAST_ACL)
    python = "".join(
        path.read_text("utf-8") for path in Path(sys.modules[key.__module__].__file__).parent.glob("*.py")
    )
    words = re.findall(r"\b(?:r|p?call)\('([A-Z]+)'", source()) + re.findall(r'\(\s*"([A-Z]+)",', python)
    commands = server.connection.command()
    refused = set()
    for name in {word.lower() for word in words} & commands.keys() - {"config", "role", "function"}:
        arguments = [key("any")] * (abs(commands[name]["arity"]) - 1)
        reply = server.connection.execute_command("ACL", "DRYRUN", "limited", name, *arguments)
        refused |= {name} if b"command" in reply else set()
    assert (len(set(words)) > 30, refused) == (True, set())


@pytest.mark.parametrize(
    ("rules", "is_seen"),
    [
        ("~* &* +@all -@dangerous", True),
        pytest.param("~toolcell:* resetchannels +@all", False, marks=pytest.mark.slow),
    ],
)
def test_an_ordinary_acl_is_enough(start_stack, rules, is_seen):
    stack = start_stack(workers=0, orchestrators=0, redis_options=("--maxmemory", "64mb"))
    stack.env["TOOLCELL_REDIS_URL"] = url_with(stack.redis, rules)
    stack.start_role("orchestrator")
    assert stack.client().submit(Agent(ScriptedModel("Hello.")), "Hi.").result(60).text == "Hello."
    assert ("Celery's commands will not see this role" not in stack.logs()) == is_seen
    if not is_seen:
        status = celery(stack.env["TOOLCELL_REDIS_URL"], "status")
        assert ("Allow it &toolcell:*" in status.stderr, "Traceback" in status.stderr) == (True, False)


@pytest.mark.parametrize(
    ("rules", "remedy"),
    [
        ("~* +@all -fcall", "run a command .*'fcall'.*gives the ACL"),
        ("~* +@all -zrange", "run a command .*`ACL LOG` names it"),
        ("~other:* +@all", r"Allow it ~toolcell:\*"),
        ("~toolcell:id ~toolcell:r* +@all", r"Allow it ~toolcell:\*"),
        ("~* +@all off", "refused the password"),
    ],
)
def test_each_refusal_by_an_acl_has_its_remedy(server, rules, remedy):
    with (
        pytest.raises(UnavailableError, match=remedy),
        Client(settings=Settings(redis_url=url_with(server, rules))) as client,
    ):
        client.status()


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        (("--rename-command", "FCALL", ""), "needs Redis 7 or later"),
        (("--cluster-enabled", "yes", "--cluster-port", "{port}"), "is a cluster"),
    ],
)
def test_a_redis_of_the_wrong_kind_is_named(tmp_path, options, remedy):
    server = RedisServer(tmp_path, *(option.format(port=free_port()) for option in options))
    try:
        with (
            pytest.raises(UnavailableError, match=remedy),
            Client(settings=Settings(redis_url=server.url)) as client,
        ):
            client.status()
    finally:
        server.kill()


@pytest.mark.parametrize(
    "trouble",
    [pytest.param(name, marks=[] if name in ("BUSY", "READONLY") else pytest.mark.slow) for name in TROUBLES],
)
def test_a_call_that_ends_while_redis_refuses_has_its_result(fleet, tools, effects, trouble):
    with ThreadPoolExecutor() as threads:
        running = threads.submit(tools.call, "post", {"seconds": 0.3})
        eventually(lambda: effects.total)
        with TROUBLES[trouble](fleet.redis):
            submitted = threads.submit(tools.call, "post")
            time.sleep(
                1.2
            )  # The length of the trouble, in which the tool ends and each role has a heartbeat.
        assert (running.result(60).error, submitted.result(60).error) == (None, None)
    assert (list(effects.counts.values()), [role.poll() for role in fleet.roles]) == ([1, 1], [None, None])
    assert f"errorstat_{trouble}" in fleet.redis.connection.info("errorstats")


@pytest.mark.parametrize("trouble", sorted(TROUBLES.keys() - {"LOADING"}))
def test_trouble_that_lasts_is_named(server, trouble):
    connection = BlockingConnection(server.url)
    connection.execute(operation("status"))
    with TROUBLES[trouble](server), pytest.raises(UnreachableError, match=rf"\((READONLY|{trouble})\)"):
        connection.execute(operation("status"), patience_seconds=0)


def test_a_role_that_starts_while_redis_refuses_says_why_and_can_be_stopped_or_goes_on(start_stack):
    stack = start_stack(workers=0, orchestrators=0)
    stack.client().status()
    with TROUBLES["NOREPLICAS"](stack.redis):
        stopped, patient = (stack.start_role("orchestrator", wait=False) for _ in range(2))
        eventually(lambda: all("min-replicas-to-write" in role.log.read_text() for role in stack.roles))
        assert re.search("failed +redis .*min-replicas-to-write", stack.cli("doctor").stdout)
        stopped.terminate()
        assert stopped.wait(60) == 0
    patient.wait_until_ready()


def test_a_role_works_if_it_may_publish_but_not_subscribe(start_stack):
    stack = start_stack(workers=0, orchestrators=0)
    stack.env["TOOLCELL_REDIS_URL"] = url_with(stack.redis, "~* &* +@all -subscribe")
    stack.start_role("orchestrator")
    assert stack.client().submit(Agent(ScriptedModel("Hello.")), "Hi.").result(60).text == "Hello."
    assert re.search("'subscribe'.*gives the ACL", stack.logs())


def test_a_role_starts_and_works_while_redis_is_full(start_stack):
    stack = start_stack(workers=0, orchestrators=0)
    # With INFO, the ledger would hold back the job's start.
    stack.env["TOOLCELL_REDIS_URL"] = url_with(stack.redis, "~* &* +@all -info")
    job = stack.client().submit(Agent(ScriptedModel("Hello.")), "Hi.")
    stack.redis.connection.config_set("maxmemory", 1)
    for role in [stack.start_role(name, wait=False) for name in ("worker", "orchestrator")]:
        role.wait_until_ready()
    assert job.result(60).text == "Hello."
    assert stack.cli("health").returncode == 0


@pytest.mark.timeout(400)
def test_calls_and_roles_outlast_a_long_outage(start_stack, effects, tmp_path):
    stack = start_stack(env=effects.env)
    client = stack.client()
    tools = effects.load_tools(client, tmp_path)
    effects.counts.clear()
    job = client.submit(Agent(ScriptedModel(("post", {"seconds": 5}), "Done."), tools=[tools]), "Go.")
    with ThreadPoolExecutor(13) as threads:
        answer = threads.submit(job.result)
        calls = [threads.submit(tools.call, "post", {"seconds": 5}) for _ in range(12)]
        eventually(lambda: len(stack.redis.connection.keys(key("work", "*"))) == 13)
        stack.redis.kill()
        time.sleep(160)
        stack.redis.start()
        before, returned = effects.total, time.monotonic()
        eventually(lambda: effects.total > before)
        print(f"Work was taken after {time.monotonic() - returned:.1f} s.")
        assert [call.result(60).error for call in calls] == [None] * 12
        assert answer.result(60).text == "Done."
    assert list(effects.counts.values()) == [1] * 13
