"""The caller's tools. Their results come from the caller's own code, which no sandbox holds."""

import asyncio
import contextvars
import functools
import inspect
import json
import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, Self, TypedDict, Unpack, cast, runtime_checkable

from toolcell.client.following import OnApproval
from toolcell.schemas.names import suggest
from toolcell_proto.calls import CallResult, ErrorKind, Image
from toolcell_proto.errors import LoadError, UsageError
from toolcell_proto.events import ApprovalRequested
from toolcell_proto.fields import check_fields
from toolcell_proto.jobs import JobSpec
from toolcell_proto.limits import MAX_RESULT_BYTES, MB
from toolcell_proto.permissions import Permissions
from toolcell_proto.tools import ToolSpec
from toolcell_runner.authoring import Tool, ToolContext, ToolFailure, tool_of
from toolcell_runner.authoring.arguments import Arguments, InvalidArguments
from toolcell_runner.authoring.results import clean_text, failed, returned
from toolcell_runner.authoring.tracebacks import describe_exception
from toolcell_runner.authoring.wrapping import split_partial

log = logging.getLogger(__name__)

THREAD_NAME = "toolcell-caller"

_NO_FOLDER = Path(os.devnull)


class Options(TypedDict, total=False):
    name: str
    description: str
    json_schema: Mapping[str, Any]
    permissions: Permissions
    """Only `destructive` and `require_approval`, since nothing could enforce the rest."""


class CallerTool:
    """What `caller_tool` makes. Calling it calls the function."""

    def __init__(self, function: Callable[..., Any] | None, options: Options) -> None:
        if function:
            functools.update_wrapper(self, split_partial(function)[0], updated=())
        self.function, self._options = function, options
        is_method = inspect.isfunction(function) and function.__code__.co_varnames[:1] == ("self",)
        # A method has yet to be bound, and with no function and no name this can only be a decorator.
        if not is_method and (function or "name" in options):
            _ = self.spec

    def __repr__(self) -> str:
        return f"caller_tool({self.function or self._options.get('name')!r})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.function:
            return self.function(*args, **kwargs)
        if len(args) != 1 or kwargs or not callable(args[0]):
            raise UsageError(f"{self!r} has no function. Answer its requests with job.answer().")
        return caller_tool(args[0], **self._options)

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """As a method, it is bound to its instance."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        return type(self)(self.function.__get__(instance, owner), self._options)

    @functools.cached_property
    def spec(self) -> ToolSpec:
        if not (self.function or "name" in self._options):
            raise UsageError("caller_tool needs a function, or else name=, description= and json_schema=.")
        function = self.function or (_any_arguments if "json_schema" in self._options else lambda: None)
        try:
            spec = Tool(function, cast(Any, self._options)).spec
        except LoadError as error:
            raise UsageError(str(error)) from None
        asked = spec.permissions.model_dump(exclude_defaults=True).keys()
        if unenforced := asked - {"destructive", "require_approval"}:
            raise UsageError(
                f"{spec.name} would run in this process, with no sandbox, so nothing could hold it to "
                f"`{min(unenforced)}`. Remove that permission, or leave it a sandboxed @tool."
            )
        check_fields("tool", spec)
        return spec

    async def run(self, arguments: Any, context: ToolContext) -> CallResult:
        """Whatever the function does becomes a result."""
        assert self.function
        try:
            positional, named = self._arguments.bind(json.dumps(arguments), context)
            call = functools.partial(self.function, *positional, **named)
            value = call() if inspect.iscoroutinefunction(self.function) else await _in_thread(call)
            value = await value if inspect.isawaitable(value) else value
            return _limited(await _in_thread(functools.partial(returned, value)))
        except InvalidArguments as error:
            return CallResult.failure(ErrorKind.INVALID_ARGUMENTS, clean_text(str(error)))
        except ToolFailure as failure:
            return _limited(failed(failure))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt | GeneratorExit) or _is_being_cancelled():
                raise
            log.warning("The caller's tool %s raised an exception.", self.spec.name, exc_info=True)
            return _raised(error)

    @functools.cached_property
    def _arguments(self) -> Arguments:
        assert self.function
        return Arguments(self.function, self._options.get("json_schema"))


def caller_tool(function: Callable[..., Any] | None = None, /, **options: Unpack[Options]) -> CallerTool:
    """A tool that runs in this process, with NO sandbox. It is a decorator too.

    Without a function, each call is a `tool_request` event, and the job waits for `job.answer`.
    """
    if unknown := options.keys() - Options.__optional_keys__:
        known = ", ".join(Options.__annotations__)
        raise UsageError(f"caller_tool has no option `{min(unknown)}`. It has {known}.")
    if function is not None and not callable(function):
        raise UsageError(f"caller_tool takes a function, or a name as in caller_tool(name={function!r:.80}).")
    declared = tool_of(function)  # What @tool says of it still holds, above all that it needs approval.
    given = {**(declared.options if declared else {}), **options}
    kept = {name: given[name] for name in Options.__optional_keys__ if given.get(name) is not None}
    return CallerTool(function, cast(Options, kept))


@runtime_checkable
class HasCallbacks(Protocol):
    @property
    def callbacks(self) -> "Callbacks": ...


@dataclass(frozen=True, eq=False)
class Callbacks:
    """What a job needs of this process. Keys begin with a sub-agent's path, as in `researcher/lookup`."""

    functions: dict[str, CallerTool] = field(default_factory=dict)
    approvers: dict[str, OnApproval] = field(default_factory=dict)
    """The sub-agents' own `on_approval`."""

    @classmethod
    def of(cls, tools: Iterable[Any]) -> Self:
        """Those of an agent's `tools`."""
        found = cls()
        for item in tools:
            if isinstance(item, CallerTool) and item.function:
                found.functions[item.spec.name] = item
            elif isinstance(item, HasCallbacks):
                found.functions.update(item.callbacks.functions)
                found.approvers.update(item.callbacks.approvers)
            elif callable(item) and not (isinstance(item, CallerTool) or tool_of(item)):
                raise UsageError(f"{item!r:.200} is not a tool. {remedy_for(item)}.")
        return found

    def beneath(self, name: str, on_approval: OnApproval | None) -> Self:
        """The same, as the parent of the sub-agent `name` knows them."""
        approvers = {f"{name}/{path}": each for path, each in self.approvers.items()}
        return type(self)(
            {f"{name}/{path}": tool for path, tool in self.functions.items()},
            {name: on_approval} if on_approval else approvers,
        )

    def check_against(self, job: JobSpec) -> None:
        """A function that fits none of the job's tools would leave it waiting, with no word of why."""
        agents = job.agent.walk(f"{job.agent_path}/" if job.agent_path else "")
        names = [path + tool.name for path, each in agents for tool in each.caller_tools]
        for name in self.functions.keys() - names:
            if owner := next((each.rpartition("/")[0] for each in names if each.endswith(f"/{name}")), None):
                raise UsageError(
                    f"{name!r} is a tool of the sub-agent {owner}. "
                    "To run it here, pass the agent of the job at the top: client.job(id, agent=agent)."
                )
            raise UsageError(f"The job has no caller's tool named {name!r}. {suggest(name, names)}")

    def approver_of(self, request: ApprovalRequested) -> OnApproval | None:
        found = (each for path, each in self.approvers.items() if f"{request.agent}/".startswith(f"{path}/"))
        return next(found, None) if request.agent else None


def remedy_for(item: object) -> str:
    """For something among `tools` that is no tool."""
    if hasattr(item, "as_tool") or getattr(item, "__name__", None) == "as_tool":
        return "Pass agent.as_tool(name=, description=)"
    if callable(item):
        return (
            "Decorate it with @tool to run it in a sandbox, "
            "or with @caller_tool to run it in this process, with none"
        )
    return "Load a path with client.load(path)"


def answer_of(output: Any, error: str | BaseException | None, images: Iterable[Image]) -> CallResult:
    """The result that `job.answer` gives."""
    images = tuple(images)
    if error is not None and (output is not None or images):
        raise UsageError("Answer with an output or with an error, and not both.")
    if isinstance(error, str):
        if not error.strip():
            raise UsageError("An answer's error cannot be empty. Say what went wrong, for the model to read.")
        result = CallResult.failure(ErrorKind.FAILED, clean_text(error))
    elif isinstance(error, BaseException):
        result = failed(error) if isinstance(error, ToolFailure) else _raised(error)
    elif error is not None or not all(isinstance(image, Image) for image in images):
        raise UsageError("An answer's error is a text or an exception, and its images are toolcell.Image.")
    elif (result := returned(output)).error:
        raise UsageError(f"The output cannot be sent as JSON:{result.error.message.partition(':')[2]}")
    result = result.model_copy(update={"images": (*result.images, *images)})
    if _limited(result) is not result:
        raise UsageError(f"An answer cannot be over {MAX_RESULT_BYTES // MB} MB. Send less.")
    return result


def _raised(error: BaseException) -> CallResult:
    """With no traceback, which would show the caller's paths and source to the model."""
    return CallResult.failure(ErrorKind.EXCEPTION, describe_exception(error, _NO_FOLDER))


def _limited(result: CallResult) -> CallResult:
    if len(result.model_dump_json().encode()) <= MAX_RESULT_BYTES:
        return result
    message = f"The tool ran, but its result is over {MAX_RESULT_BYTES // MB} MB. Ask for less."
    return CallResult.failure(ErrorKind.OUTPUT_TOO_LARGE, message)


def _any_arguments(**arguments: Any) -> None:
    pass


def _is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def _in_thread(call: Callable[[], Any]) -> Any:
    """A daemon thread of its own, so that a function that hangs holds up neither others nor the exit."""
    future: Future[tuple[Any, BaseException | None]] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result((call(), None))
        except BaseException as error:  # An asyncio future refuses some, such as StopIteration.
            future.set_result((None, error))

    threading.Thread(target=contextvars.copy_context().run, args=[run], name=THREAD_NAME, daemon=True).start()
    value, error = await asyncio.wrap_future(future)
    if error is not None:
        raise error
    return value
