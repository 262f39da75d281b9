import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from toolcell.models import providers
from toolcell.models.direct import Exchange
from toolcell.models.exchange import ChatRequest
from toolcell.models.history import History
from toolcell.models.script import ScriptedModel
from toolcell_proto.jobs import ModelSpec


@pytest.mark.parametrize(
    ("model", "variables"),
    [
        ("google:keyless", "GOOGLE_API_KEY or GEMINI_API_KEY"),
        ("openai:keyless", "OPENAI_API_KEY"),
        ("openai-chat:keyless", "OPENAI_API_KEY"),
        ("anthropic:keyless", "ANTHROPIC_API_KEY"),
    ],
)
def test_a_missing_key_is_one_line_that_names_the_variable(model, variables, monkeypatch):
    for name in [name for name in os.environ if name.endswith(("_API_KEY", "_BASE_URL"))]:
        monkeypatch.setenv(name, " ")

    fault = Exchange(ChatRequest(ModelSpec(name=model)), History([])).outcome()

    assert fault.message == f"{model}: This model needs a key. Set {variables} where the orchestrator runs."
    assert not fault.transient


def test_a_server_that_is_down_is_a_transient_fault(monkeypatch):
    history = History([])
    history.say("Hello?")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setenv("LLAMACPP_BASE_URL", f"http://127.0.0.1:{unheard.getsockname()[1]}/v1")

        fault = Exchange(ChatRequest(ModelSpec(name="llamacpp:down")), history).outcome()

    assert fault.transient and "can reach the model's server" in fault.message


def test_a_reply_that_trickles_on_is_ended_at_the_timeout():
    history = History([])
    history.say("Hello?")
    endless = ScriptedModel("and on " * 500, delay=30)

    fault = Exchange(ChatRequest(endless.spec, settings={"timeout": 0.1}), history).outcome()

    assert fault.transient and "took over 0.1 s" in fault.message


def test_a_model_in_use_does_not_wait_while_another_providers_sdk_is_imported(monkeypatch):
    importing, imported = threading.Event(), threading.Event()
    monkeypatch.setattr(
        providers, "build", lambda spec: "vllm" in spec.name or importing.set() or imported.wait(60)
    )

    def begin(name):
        return Exchange(ChatRequest(ModelSpec(name=name)), History([]))

    begin("vllm:in-use")
    with ThreadPoolExecutor() as threads:
        threads.submit(begin, "ollama:first-use")
        importing.wait(60)
        try:
            assert threads.submit(begin, "vllm:in-use").result(timeout=20)
        finally:
            imported.set()
