"""The agent and the request that the options of `run` and `submit` describe."""

from contextlib import nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from toolcell.agent import Agent, hosted_tool
from toolcell.cli.agent_options import AgentOptions, RequestOptions
from toolcell.cli.client import CommandClient
from toolcell.cli.code_calls import check_paths, load_code_with_calls
from toolcell.cli.inputs import parse_json, read_bytes, read_json
from toolcell.cli.options import CODE, ToolOptions, note_unused_files, parse_pairs
from toolcell.cli.servers import check_options, is_config
from toolcell.client.checks import Prompt
from toolcell.client.history_import import MAX_IMPORTED_BYTES
from toolcell.models.image_headers import read_header
from toolcell.models.local import TextCalls
from toolcell.models.specs import check_settings, to_model_spec
from toolcell_proto.calls import Image
from toolcell_proto.errors import UsageError
from toolcell_proto.jobs import ModelSpec
from toolcell_runtime.ledger.connection import run_now

if TYPE_CHECKING:
    from toolcell.cli.agent_file.reading import AgentFile

_PLAIN_FLAGS = ("name", "instructions", "max_steps", "max_tokens", "max_cost", "tool_choice")


class AgentPlan:
    """An agent's file with the flags laid over it. Making one needs no service, so mistakes show at once."""

    def __init__(self, options: AgentOptions, loading: ToolOptions) -> None:
        self._options, self._loading = options, loading
        self._file = _read_file(options.agent, options.trust_agent) if options.agent else None
        with self._file.blaming() if self._file else nullcontext():
            from_file = self._file.table.plain_arguments() if self._file else {}
        self._arguments = _lay_over(from_file, options)
        if options.call_from_code:
            check_paths(options.tools or ())
        if (loading.image or "").lower().endswith((".png", ".jpg", ".jpeg", ".gif", ".webp")):
            raise UsageError("--image is the sandbox's image. To show the model one, use --prompt-image.")

    def build(self, client: CommandClient, *, has_files: bool, out: Path | None = None) -> Agent:
        model, hosted = self._model(client), list(map(hosted_tool, self._options.hosted_tools or ()))
        if client.services.runs_jobs:
            client.stack.ensure_roles("orchestrator", "worker")  # They start while the tools load.
        tools = self._load_tools(client, model, out)
        tools += [each for each in hosted if each not in tools]
        agent = Agent(model, tools=tools, **self._arguments)
        flags = self._options
        # A mistake is blamed on the file only if no flag could have caused it.
        is_changed = flags.tools or flags.approval or flags.tool_choice or flags.output_schema
        with self._file.blaming() if self._file and not is_changed else nullcontext():
            spec, _ = run_now(agent.resolve(client.inner))
        if has_files:
            note_unused_files(tool for toolset in spec.all_toolsets for tool in toolset.tools)
        return agent

    def _model(self, client: CommandClient) -> ModelSpec:
        given = self._options.model or (self._file and self._file.table.model)
        if not (given := given or client.services.settings.model):
            raise UsageError("Name a model, as in --model google:gemini-3.8-flash, or set TOOLCELL_MODEL.")
        model = to_model_spec(given)
        return TextCalls(model.name).spec if self._options.text_calls and not model.options else model

    def _load_tools(self, client: CommandClient, model: ModelSpec, out: Path | None) -> list[Any]:
        paths, loading, file = self._options.tools or (), self._loading, self._file
        entries = (tools for each in file.walk() for tools in each.table.all_tools) if file else ()
        if configs := [str(each.path) for each in entries if is_config(str(each.path))]:
            check_options(
                configs, ToolOptions(write_back=loading.write_back), runs_jobs=client.services.runs_jobs
            )
            loading = replace(loading, write_back=loading.write_back and any(map(is_config, paths)))
        if self._options.call_from_code:
            toolsets = [load_code_with_calls(client, paths, loading, out)]
        else:
            toolsets = client.load_tools(paths, loading, as_session=True, out=out)
        if not file:
            return toolsets
        from toolcell.cli.agent_file.loading import Loader

        loader = Loader(client, out, self._loading.write_back)
        return [*loader.tools_of(file, model, with_code=CODE not in paths), *toolsets]


def read_request(text: str, options: RequestOptions) -> dict[str, Any]:
    """The prompt, and other arguments of `client.submit`."""
    images = list(map(_read_image, options.images or ()))
    prompt: Prompt = [text, *images] if images else text
    history = read_json(options.history, max_bytes=MAX_IMPORTED_BYTES) if options.history else None
    if isinstance(history, dict):  # As `run --json` prints it, and as an export has it.
        history = history.get("messages", history)
    if options.history and not isinstance(history, list):
        raise UsageError(f'{options.history} must hold a list of messages, or an object with "messages".')
    context = None if options.context is None else parse_json(options.context, "--context", dict)
    return {"prompt": prompt, "history": history, "context": context}


def _read_file(path: Path, is_trusted: bool) -> "AgentFile":
    from toolcell.cli.agent_file.consent import require_consent
    from toolcell.cli.agent_file.reading import read_agent_file

    file = read_agent_file(path)
    require_consent(file, is_given=is_trusted)
    return file


def _read_image(path: Path) -> Image:
    if read_header(data := read_bytes(path)) is None:
        raise UsageError(f"{path} is not a whole PNG, JPEG, GIF or WebP image. Give other files with --file.")
    return Image(data=data)


def _lay_over(arguments: dict[str, Any], options: AgentOptions) -> dict[str, Any]:
    """Arguments of `Agent`, as the flags change them."""
    flags = {name: value for name in _PLAIN_FLAGS if (value := getattr(options, name)) is not None}
    if options.output_schema:
        flags["output_type"] = read_json(options.output_schema, dict)
    settings = {name: _as_value(text) for name, text in parse_pairs(options.settings, "--setting").items()}
    check_settings(settings)
    rules = parse_pairs(options.approval, "--approval", "TOOL=allow, TOOL=ask or TOOL=deny")
    # The most specific pattern wins. So drop the file's rules that would weaken a flag's wider pattern.
    kept = {
        pattern: rule
        for pattern, rule in arguments.get("approval", {}).items()
        if not any(
            fnmatchcase(pattern, wider) and (rule == "allow" or given == "deny")
            for wider, given in rules.items()
        )
    }
    return (
        arguments | flags | {"settings": arguments.get("settings", {}) | settings, "approval": kept | rules}
    )


def _as_value(text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return text
