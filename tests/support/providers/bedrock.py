"""Bedrock's ConverseStream, whose events are binary frames."""

import json
import struct
from zlib import crc32

from tests.support.providers.protocol import argument_text, halves, new_id, require, require_name, words

USAGE = {"inputTokens": 10, "cacheReadInputTokens": 100, "outputTokens": 5, "totalTokens": 115}


def check(body):
    for tool in body.get("toolConfig", {}).get("tools", []):
        if "cachePoint" not in tool:
            require_name(tool["toolSpec"]["name"])
    asked = []
    for message in body["messages"]:
        blocks = message["content"]
        answered = [block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block]
        require(answered == asked, "Expected toolResult blocks for each toolUse.")
        asked = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
    require(not asked, "A toolUse has no toolResult.")


def stream(say):
    yield _frame("messageStart", role="assistant")
    for word in words(say.text):
        yield _frame("contentBlockDelta", contentBlockIndex=0, delta={"text": word})
    for index, (name, arguments) in enumerate(say.calls, 1):
        start = {"toolUse": {"toolUseId": new_id("tooluse"), "name": name}}
        yield _frame("contentBlockStart", contentBlockIndex=index, start=start)
        for half in halves(argument_text(arguments)):
            yield _frame("contentBlockDelta", contentBlockIndex=index, delta={"toolUse": {"input": half}})
        yield _frame("contentBlockStop", contentBlockIndex=index)
    ending = "tool_use" if say.calls else {"stop": "end_turn"}.get(say.ending, say.ending)
    yield _frame("messageStop", stopReason=ending)
    yield _frame("metadata", usage=USAGE, metrics={"latencyMs": 1})


def _frame(kind, **payload):
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    frame = prelude + struct.pack(">I", crc32(prelude)) + headers + body
    return frame + struct.pack(">I", crc32(frame))
