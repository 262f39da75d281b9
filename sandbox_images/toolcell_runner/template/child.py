"""The process that runs the tool. It is forked ahead of its call, and killed after it or its session."""

import os
import socket
import sys
import time
from typing import TYPE_CHECKING, Any, NoReturn

from pydantic_core import to_json

from toolcell_proto.wire.frames import Kind, encode, encode_pieces
from toolcell_proto.wire.layout import TOOL_UID
from toolcell_proto.wire.messages import FIRST_KERNEL, LATER_KERNEL, Invocation
from toolcell_runner.template.channel import Channel
from toolcell_runner.template.toolset import Toolset, encode_answer

if TYPE_CHECKING:
    from toolcell_runner.mcp.server import Server


def become_child(
    tools: "Toolset | Server", likely_tool: str, supervisor: int, stdout: int, stderr: int
) -> NoReturn:
    try:
        os.setresuid(TOOL_UID, TOOL_UID, TOOL_UID)
        os.setsid()  # Or it could send SIGCONT to the template, as any process may within its session.
        for source, target in ((stdout, 1), (stderr, 2)):
            os.dup2(source, target)
            os.close(source)
        os.set_inheritable(supervisor, False)
        _prepare_and_serve(
            tools, likely_tool, socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, supervisor)
        )
        os._exit(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _prepare_and_serve(tools: "Toolset | Server", likely_tool: str, supervisor: socket.socket) -> None:
    channel = Channel(supervisor)
    if isinstance(tools, Toolset):
        tools.prepare(likely_tool, supervisor)
    spans: list[Any] = []
    if "opentelemetry.sdk.trace" in sys.modules:
        from toolcell_runner.template.spans import collect_spans

        spans = collect_spans()
    if channel.is_forked():  # The tool file forked, and both processes came back here.
        return
    supervisor.sendall(encode(Kind.READY))
    if isinstance(tools, Toolset) and likely_tool in (FIRST_KERNEL, LATER_KERNEL):
        from toolcell_runner.template.session import leave_if_shadowed

        leave_if_shadowed(tools.setup, supervisor)
        channel.expect_replies()  # By its first save, the session may have no room for another thread.
    serve_calls(tools, channel, spans)


def serve_calls(tools: "Toolset | Server", channel: Channel, spans: list[Any]) -> None:
    """Only a session's child gets a second call. Any other is killed while it waits for one."""
    while True:
        call = Invocation.decode(channel.receive_call())
        deadline = time.monotonic() + call.timeout_seconds
        answer = encode_answer(result := tools.run(call))
        if channel.is_forked():
            return
        if call.tool and isinstance(tools, Toolset) and tools.finish(deadline):
            answer = encode_answer(result, left_files=True)
        heading = encode(Kind.SPANS, to_json(spans)) if spans else b""
        channel.send_answer(encode_pieces(Kind.ANSWER, answer, heading=heading))
        spans.clear()
