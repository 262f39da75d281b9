import subprocess
import sys

import pytest

from toolcell.loop.checks import check_agent
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import AgentSpec, ModelSpec, SubAgent
from toolcell_proto.tools import ToolsetSource, ToolsetSpec, ToolSpec


def toolset(name):
    return ToolsetSpec(source=ToolsetSource(name="tools.py", bundle="0"), tools=(ToolSpec(name=name),))


READER = SubAgent(name="reader", description="", agent=AgentSpec(model=ModelSpec(name="google:gemini")))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": ModelSpec(name="gogle:gemini")}, "no model provider 'gogle'. Did you mean 'google'"),
        ({"model": ModelSpec(name="gemini:gemini-3.8-flash")}, "Did you mean 'google'"),
        ({"model": ModelSpec(name="claude-opus-5-6")}, "such as 'anthropic:claude-opus-5-6'"),
        ({"model": ModelSpec(name="google:")}, "PROVIDER:MODEL"),
        ({"model": ModelSpec(name="google:../../files")}, "cannot be a model's name"),
        ({"model": ModelSpec(name="google:flash?alt=json")}, "cannot be a model's name"),
        (
            {"settings": {"extra_headers": {"authorization": "mine"}}},
            "not a model setting that a job may give",
        ),
        ({"settings": {"extra_body": {}}}, "not a model setting"),
        ({"settings": {"openai_previous_response_id": "resp_1"}}, "not a model setting"),
        ({"settings": {"temprature": 0}}, "Did you mean 'temperature'"),
        ({"settings": {"temperature": "warm"}}, "cannot be 'warm'"),
        ({"settings": {"temperature": float("nan")}}, "cannot be nan"),
        ({"settings": {"max_tokens": True}}, "cannot be True"),
        ({"settings": {"thinking": "hard"}}, "Choose from: minimal"),
        ({"settings": {"max_result_chars": 0}}, "above zero"),
        ({"settings": {"timeout": 1e9}}, "at most 3600 seconds"),
        ({"model": ModelSpec(name="ollama:" + "x" * 250)}, "at most 256 characters"),
        ({"approval": {f"{number}*": "ask" for number in range(1001)}}, "1000 approval rules"),
        ({"approval": {"?" * 257: "ask"}}, "up to 256 characters"),
        ({"hosted_tools": ("websearch",)}, "Did you mean 'web_search'"),
        ({"tool_choice": "delete_fiel"}, "Did you mean 'delete_file'"),
        ({"tool_choice": "required", "toolsets": ()}, "the agent has none"),
        ({"approval": {"delete_fiel": "deny"}}, "names no tool. Did you mean 'delete_file'"),
        ({"approval": {"web_search": "ask"}, "hosted_tools": ("web_search",)}, "The provider runs"),
        ({"toolsets": (toolset("twin"), toolset("twin"))}, "2 tools named 'twin'"),
        ({"toolsets": (toolset("final_result"),), "output_schema": {}}, "Rename your tool"),
        ({"agents": (READER,), "caller_tools": (ToolSpec(name="reader/ask"),)}, "of the sub-agent 'reader'"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(fields, words):
    agent = AgentSpec(
        **{"model": ModelSpec(name="google:gemini"), "toolsets": (toolset("delete_file"),)} | fields
    )

    with pytest.raises(UsageError, match=words):
        check_agent(agent)


@pytest.mark.parametrize(
    "name", ["ollama:qwen3:0.6b", "vllm:Qwen/Qwen3-8B", "llamacpp:../models/my model.gguf"]
)
def test_local_models_may_have_any_name(name):
    assert check_agent(AgentSpec(model=ModelSpec(name=name))) is None


def test_a_client_imports_no_model_library():
    program = "import sys, toolcell.loop.checks, toolcell.models.script; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()

    assert not {"pydantic_ai", "openai", "anthropic", "google.genai", "jsonschema"} & set(modules)
