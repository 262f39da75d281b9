"""A Python toolset in a child: executing its files, describing its tools and running one of them."""

import errno
import os
import socket
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from pydantic_core import from_json, to_json

from toolcell_proto.calls import CallResult, ErrorKind
from toolcell_proto.errors import LoadError
from toolcell_proto.wire.layout import TOOLSET, WORKING_FOLDER, WORKSPACE
from toolcell_proto.wire.messages import Invocation, Setup
from toolcell_runner.authoring import Tool, ToolContext
from toolcell_runner.authoring.loading import PATH_ADVICE, forget_modules, load_tools
from toolcell_runner.authoring.tools import FINGERPRINT_TOOL
from toolcell_runner.template.channel import receive
from toolcell_runner.template.omissions import Omissions
from toolcell_runner.template.paths import noting_missed_paths
from toolcell_runner.template.secrets import placeholders_for, stopping_at_secrets
from toolcell_runner.template.shutdown import flush_prints, has_work_left, shut_down

_SAMPLE_CALL = b"".join(Invocation(1, "sample", b'{"secrets": {}}', b'{"number": 1, "text": "a"}').encode())


class Toolset:
    def __init__(self, setup: Setup, declared_secrets: set[str]) -> None:
        self.setup = setup
        self._other_secrets = sorted(declared_secrets - {*setup.secret_names, *os.environ})
        self._root = Path(TOOLSET)
        self._sample_tool = Tool(_sample, {})
        self._tools: dict[str, Tool] = {}
        self._problem = ""
        self._folder = Path(WORKSPACE if setup.has_workspace else WORKING_FOLDER)
        self._missed_paths: list[str] = []
        self._omissions: Omissions | None = None
        """Set if the files could not be executed whole."""

    def prepare(self, likely_tool: str, supervisor: socket.socket) -> None:
        """Do all that can be done before the call arrives."""
        self.warm_up()
        if not self.setup.has_workspace:
            os.mkdir(WORKING_FOLDER)  # noqa: PTH102  (pathlib would cost page faults.)
        if self.setup.secret_names:
            os.environ.update(from_json(receive(supervisor)[1])["secrets"])
        self._load()
        if likely_tool in self._tools:
            self._tools[likely_tool].prepare()

    def run(self, call: Invocation) -> CallResult:
        if call.tool in ("", FINGERPRINT_TOOL):
            try:
                return self._describe(call)
            except LoadError as error:
                return CallResult.failure(ErrorKind.EXCEPTION, str(error))
        if self._missed_paths:
            self._reload_in_workspace()
        if call.tool not in self._tools:
            advice = self._omissions.advice() if self._omissions else ""
            problem = self._problem or f"The toolset no longer defines {call.tool}.{advice}"
            return CallResult.failure(ErrorKind.EXCEPTION, problem)
        result = _invoke(self._tools[call.tool], call, self._folder)
        if result.error and result.error.kind is ErrorKind.EXCEPTION:
            return CallResult.failure(ErrorKind.EXCEPTION, self._advise(result.error.message))
        return result

    def finish(self, deadline: float) -> bool:
        """Returns whether the tool has left files in a working directory that is not kept."""
        if self.setup.lifetime == "call":
            shut_down(deadline, keeps_files=self.setup.has_workspace)
        flush_prints()
        if self.setup.lifetime == "call" and not self.setup.has_workspace:
            try:
                os.rmdir(WORKING_FOLDER)  # noqa: PTH106
            except OSError as error:
                return error.errno == errno.ENOTEMPTY and os.listdir(WORKING_FOLDER) != ["__pycache__"]  # noqa: PTH208
        return False

    def warm_up(self) -> None:
        """Run a sample call. Most of a quick call's time goes to page faults, which this takes in advance."""
        encode_answer(_invoke(self._sample_tool, Invocation.decode(_SAMPLE_CALL), self._root))
        has_work_left()
        flush_prints()

    def preload(self) -> None:
        """Execute the files in the template, unless they turn out to need a secret, which only a call has."""
        environment = dict(os.environ)
        with stopping_at_secrets(self.setup.secret_names, or_listing=True) as asked:
            self._load()
        if asked:
            self._unload()
            os.environ.clear()
            os.environ.update(environment)

    def _load(self) -> None:
        """Execute the files, unless the template already has."""
        if not self._tools and not self._problem:
            try:
                may_reload = self.setup.has_workspace and self.setup.lifetime == "call"
                with noting_missed_paths(self._missed_paths) if may_reload else nullcontext():
                    self._tools = self._execute_files()
            except LoadError as error:
                self._problem = str(error)

    def _unload(self) -> None:
        self._tools, self._problem, self._missed_paths, self._omissions = {}, "", [], None
        forget_modules(self._root)

    def _execute_files(self) -> dict[str, Tool]:
        try:
            return load_tools(self._root, self.setup.modules)
        except LoadError:
            if not self._other_secrets:
                raise
        forget_modules(self._root)
        self._omissions = Omissions(self._other_secrets)
        return load_tools(self._root, self.setup.modules, self._omissions.execute)

    def _reload_in_workspace(self) -> None:
        """Execute the files again, if their module-level code looked for a file that the workspace has."""
        missed, self._missed_paths = self._missed_paths, []
        if any(os.path.lexists(f"{WORKSPACE}/{path}") for path in missed):
            os.chdir(WORKSPACE)
            self._unload()
            self._load()
            for path in self._missed_paths:
                if os.path.lexists(f"{TOOLSET}/{path}"):
                    self._tools = {}
                    self._problem = (
                        "Module-level code uses relative paths for files of both the workspace and the "
                        f"toolset. Find {path!r} with Path(__file__).parent."
                    )
            self._missed_paths = []

    def _describe(self, call: Invocation) -> CallResult:
        tools = self._tools
        if self._omissions:  # A tool may have been left out. No call runs in a process that has placeholders.
            forget_modules(self._root)
            try:
                with placeholders_for(self._other_secrets):
                    tools = load_tools(self._root, self.setup.modules)
            except LoadError as error:
                if str(error) == self._problem:
                    raise
                raise LoadError(
                    f"{error}\nThe file is described without {', '.join(self._other_secrets)}, "
                    "with a placeholder instead. Move code that needs the real value into the tool."
                ) from None
        elif self._problem:
            raise LoadError(self._problem)
        if call.tool == FINGERPRINT_TOOL:
            from toolcell_runner.authoring.fingerprint import observe

            probe = Tool(partial(observe, tools, self._root, self.setup.modules[0]), {})
            return probe.invoke(bytes(call.arguments), ToolContext())
        return CallResult(output=[tool.spec for tool in tools.values()])

    def _advise(self, message: str) -> str:
        if self._omissions and self._omissions.explains(message):
            return message + self._omissions.advice()
        if f"Permission denied: '{TOOLSET}/" in message:
            return f"{message}\n{PATH_ADVICE}"
        return message


def _invoke(tool: Tool, call: Invocation, folder: Path) -> CallResult:
    context = from_json(call.context, cache_strings=False)  # A hit in the cache costs a page fault.
    os.chdir(folder)
    if context["secrets"]:
        os.environ.update(context["secrets"])
    context["workspace"] = folder
    return tool.invoke(bytes(call.arguments), ToolContext(**context))


def encode_answer(result: CallResult, *, left_files: bool = False) -> bytes:
    fields = {
        "output": result.output,
        "message": result.message,
        "images": result.images,
        "error": result.error,
        "left_files": left_files,
    }
    return to_json(fields, inf_nan_mode="null")


def _sample(number: float, text: str) -> dict[str, float]:
    return {text: number}
