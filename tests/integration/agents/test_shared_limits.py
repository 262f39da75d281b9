"""Two orchestrators, each with one slot and its own key, so that the provider can tell them apart."""

import pytest

from tests.support.providers import Say, http_error
from tests.support.providers.ended import Ended
from tests.support.stack import eventually
from toolcell import Agent


@pytest.fixture(scope="module")
def client(start_module_stack, provider_server):
    env = provider_server.env | {"TOOLCELL_RATE_LIMITS": '{"*:limited": 60}'}
    stack = start_module_stack(env=env, workers=0, orchestrators=0)
    for key in ("one", "other"):
        stack.start_role("orchestrator", "--concurrency", 1, env={"LLAMACPP_API_KEY": key}, wait=False)
    for role in stack.roles:
        role.wait_until_ready()
    return stack.client()


def ask(client, provider, model):
    """A job whose request has reached the provider."""
    count = len(provider.requests)
    job = client.submit(Agent(model), "Go.")
    eventually(lambda: len(provider.requests) > count)
    return job


def keys(provider):
    return [request.headers["authorization"] for request in provider.requests]


@pytest.mark.slow
def test_a_429_on_one_orchestrator_holds_back_the_other(client, provider):
    held = [Say("Done.", hold_before="Done.") for _ in range(2)]
    provider.expect(held[0], http_error(429, "Slow down.", {"retry-after": "600"}), held[1])
    first = ask(client, provider, "llamacpp:busy")
    refused = ask(client, provider, "llamacpp:busy")
    eventually(lambda: "rate limit" in str(refused.waiting))
    filler = ask(client, provider, "llamacpp:free")  # Keeps the orchestrator that was refused busy.
    held[0].resume.set()
    assert Ended(first).result.ok

    late = client.submit(Agent("llamacpp:busy"), "Go.")

    eventually(lambda: "rate limit" in str(late.waiting))
    assert keys(provider)[0] != keys(provider)[1] == keys(provider)[2] and len(provider.requests) == 3
    held[1].resume.set()
    assert Ended(filler).result.ok
    for job in (refused, late):
        job.cancel()


@pytest.mark.slow
def test_orchestrators_share_the_operators_rate_limit(client, provider):
    eventually(lambda: not any(role.busy for role in client.status().roles))
    held = Say("Done.", hold_before="Done.")
    provider.expect(held, Say("Done."))

    jobs = [ask(client, provider, "llamacpp:limited") for _ in range(2)]
    held.resume.set()

    first, second = (Ended(job).of("step")[0].time_ns for job in jobs)
    assert len(set(keys(provider))) == 2 and second - first > 900_000_000
