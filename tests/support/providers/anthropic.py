import re
from itertools import groupby

from tests.support.providers.limits import check_draft_2020, check_images
from tests.support.providers.protocol import (
    argument_text,
    event,
    halves,
    new_id,
    require,
    require_name,
    require_signatures,
    words,
)

ENDINGS = {"stop": "end_turn", "length": "max_tokens", "blocked": "refusal"}

_FIRST_SEEN_AFTER = {}


def check(path, body, sent):
    check_images(body, request_mb=32, count=100, each_mb=5, side=8000, side_past_20=2000)
    require("max_tokens" in body, "max_tokens: Field required")
    for tool in body.get("tools", []):
        require_name(tool["name"], r"[A-Za-z0-9_-]{1,128}")
        root = tool.get("input_schema", {})
        check_draft_2020(root)
        require(not {"anyOf", "oneOf", "allOf"} & set(root), "input_schema cannot combine at the top level.")
    if body.get("tool_choice", {}).get("type") in ("any", "tool"):
        require(not re.search(r"(opus|sonnet)-5-[56]", body["model"]), "This model cannot be forced.")
    asked, seen = [], set()
    for blocks in _turns(body):
        require(
            blocks and all(block.get("text", "-").strip() for block in blocks), "Content must not be empty."
        )
        inner = [part for block in blocks if block["type"] == "tool_result" for part in _parts(block)]
        require(all(part.get("text", "-") for part in inner), "Text content blocks must be non-empty.")
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(answered == asked, "Each tool_use must have a tool_result in the next message.")
        require(all("tool_use_id" in block for block in blocks[: len(asked)]), "Results must come first.")
        calls = [block for block in blocks if block["type"] == "tool_use"]
        for call in calls:
            require(
                re.fullmatch(r"[\w-]+", call["id"]) and call["id"] not in seen, "A tool_use id is not valid."
            )
            require(isinstance(call["input"], dict), "tool_use.input must be an object.")
            require_name(call["name"], r"[A-Za-z0-9_-]{1,128}")
            seen.add(call["id"])
        asked = [call["id"] for call in calls]
    require(not asked, "A tool_use has no tool_result.")
    for blocks in _turns(body)[:-1]:
        hosted = {block["id"] for block in blocks if block["type"] == "server_tool_use"}
        require(hosted <= {block.get("tool_use_id") for block in blocks}, "A server_tool_use has no result.")
    if re.search(r"(opus|sonnet)-5-[56]", body["model"]):
        body = _unmoved_turns(body)
    require_signatures(body, sent, r'"(toolu_\w+)"', r'"signature": ?"([^"]+)"')


def _unmoved_turns(body):
    """These models tie their thinking to all that came before it. A turn that has moved must come without."""
    turns, unmoved = _turns(body), []
    for position, blocks in enumerate(turns):
        before = [{**block, "cache_control": None} for turn in turns[:position] for block in turn]
        ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
        if all(_FIRST_SEEN_AFTER.setdefault(id, before) == before for id in ids):
            unmoved += [block for block in blocks if block["type"] != "tool_result"]
        else:
            require(all(block["type"] != "thinking" for block in blocks), "A thinking block is stale.")
    return unmoved


def results(body):
    contents = [block["content"] for turn in _turns(body) for block in turn if block["type"] == "tool_result"]
    return [
        content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        for content in contents
    ]


def whole(say):
    content = (
        [{"type": "thinking", "thinking": say.thinking, "signature": new_id("sig")}] if say.thinking else []
    )
    content += [{"type": "text", "text": say.text}] if say.text else []
    content += [
        {"type": "tool_use", "id": new_id("toolu"), "name": name, "input": given} for name, given in say.calls
    ]
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": "claude",
        "content": content,
        "stop_reason": "tool_use"
        if say.calls and say.ending == "stop"
        else ENDINGS.get(say.ending, say.ending),
        "usage": {"input_tokens": 10, "output_tokens": 5},
    }


def stream(reply):
    yield event("message_start", message={**reply, "content": [], "stop_reason": None})
    for index, block in enumerate(reply["content"]):
        start, deltas = _split(block)
        yield event("content_block_start", index=index, content_block=start)
        yield from (event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield event("content_block_stop", index=index)
    yield event("message_delta", delta={"stop_reason": reply["stop_reason"]}, usage=reply["usage"])
    yield event("message_stop")


def _split(block):
    match block["type"]:
        case "text":
            return {**block, "text": ""}, [
                {"type": "text_delta", "text": word} for word in words(block["text"])
            ]
        case "thinking":
            return {**block, "thinking": "", "signature": ""}, [
                {"type": "thinking_delta", "thinking": block["thinking"]},
                {"type": "signature_delta", "signature": block["signature"]},
            ]
        case "tool_use" | "server_tool_use":
            pieces = halves(argument_text(block["input"]))
            return {**block, "input": {}}, [
                {"type": "input_json_delta", "partial_json": one} for one in pieces
            ]
    return block, []


def _turns(body):
    """Messages in a row from one role count as one turn."""
    return [
        [block for message in run for block in _blocks(message["content"])]
        for _, run in groupby(body["messages"], lambda message: message["role"])
    ]


def _parts(result):
    return result["content"] if isinstance(result["content"], list) else []


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
