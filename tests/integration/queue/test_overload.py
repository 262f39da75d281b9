"""Whole stacks, with more than Redis could hold, and with tenants at their limits."""

import json

import pytest

from tests.support.stack import eventually
from toolcell import Agent, Client, QuotaError, ScriptedModel, UsageError

TOOLS = '''
from toolcell import tool


@tool
def repeat(text: str, times: int) -> str:
    """The text, many times over."""
    return text * times
'''
LIMITS = {"TOOLCELL_TENANTS__ACME__MODELS": "openai:gpt-*", "TOOLCELL_TENANTS__SMALL__HELD": "1MB"}


@pytest.fixture(scope="module")
def stack(start_module_stack):
    return start_module_stack(env=LIMITS, redis_options=("--maxmemory", "12mb"))


@pytest.fixture(scope="module")
def tools_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("tools") / "tools.py"
    path.write_text(TOOLS)
    return path


@pytest.mark.slow
def test_jobs_that_return_more_than_redis_can_hold_all_finish(stack, tools_path):
    client = stack.client()
    script = ScriptedModel(("repeat", {"text": "{{prompt}} ", "times": 100_000}), "{{result}}")
    agent = Agent(script, tools=[client.load(tools_path)], settings={"max_result_chars": 600_000})
    jobs = [client.submit(agent, f"{number:04}") for number in range(30)]

    assert [job.result(120).text for job in jobs] == [f"{number:04} " * 100_000 for number in range(30)]
    eventually(lambda: stack.redis.connection.info("memory")["used_memory"] < 4_000_000)
    assert "".join(event.text for event in jobs[0].history() if event.type == "text") == "0000 " * 100_000


@pytest.mark.slow
def test_a_client_with_another_store_sends_and_receives_large_values(stack, tools_path, tmp_path):
    with Client(settings=stack.settings(home=tmp_path)) as client:
        tools, text = client.load(tools_path), "é" * 300_000
        assert tools.call("repeat", {"text": text, "times": 3}).output == text * 3

        first = client.submit(Agent(ScriptedModel("{{prompt}}")), text)
        assert first.result(60).text == text
        second = client.submit(Agent(ScriptedModel("Again.")), "Go on.", after=first)
        assert [message["parts"][0]["content"] for message in second.result(60).messages] == [
            *(text, text),
            *("Go on.", "Again."),
        ]


@pytest.mark.slow
def test_a_map_is_not_refused_for_what_it_has_itself_submitted_ahead(stack, tools_path):
    arguments = ({"text": f"{number:0300000}", "times": 1} for number in range(8))
    results = stack.client("small").load(tools_path).map("repeat", arguments)
    assert [int(result.output[-9:]) for result in results] == list(range(8))


def test_an_export_names_a_damaged_job_and_has_the_others(stack):
    client, agent = stack.client("exporter"), Agent(ScriptedModel("Done."))
    jobs = [client.submit(agent, prompt) for prompt in ("Damage me. " * 3000, "Leave me.")]
    assert all(job.result(60).ok for job in jobs)
    for path in (stack.folder / "home/store").glob(f"values-*/*-{3000 * 11 + 2}-*"):
        path.write_text("Junk.")

    exported = stack.cli("jobs", "--export", "-", env={"TOOLCELL_TENANT": "exporter"})
    assert [json.loads(line)["ok"] for line in exported.stdout.splitlines()] == [False, True]
    assert jobs[0].id in exported.stderr


def test_a_tenant_may_name_only_its_own_models(stack):
    agent = Agent(ScriptedModel("Hello."))
    refused, allowed = (stack.client(tenant).submit(agent, "Hi.").result(60) for tenant in ("acme", "other"))

    assert (allowed.text, refused.usage.requests) == ("Hello.", 0)
    assert "acme may not use scripted:script. It may use: openai:gpt-*" in refused.error


def test_a_client_that_has_the_limit_on_models_refuses_the_submission(stack):
    settings = stack.settings(tenants={"acme": {"models": "openai:gpt-*"}})
    scripted = Agent(ScriptedModel("Hello."))
    with Client(tenant="acme", settings=settings) as client:
        for agent in (scripted, Agent("openai:gpt-6.2-sol", tools=[scripted.as_tool()])):
            with pytest.raises(UsageError, match="acme may not use scripted:script"):
                client.submit(agent, "Hi.")


@pytest.mark.slow
def test_a_tenants_files_count_among_the_bytes_that_it_holds(stack):
    client = stack.client("small")
    large = client.workspace({"large.bin": bytes(range(256)) * 8000})

    def is_refused():
        try:
            client.workspace({"small.txt": "Small."})
        except QuotaError:
            return True
        return False

    eventually(is_refused, every=0.2)
    assert stack.client("other").workspace({"small.txt": "Small."})
    large.delete()
    eventually(lambda: not is_refused(), every=0.2)
