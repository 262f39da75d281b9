"""JSON Schemas of the messages that Redis holds, for programs in other languages.

`python -m toolcell_proto.schemas` prints them.
"""

import json
from typing import Any

from pydantic import TypeAdapter

from toolcell_proto.calls import Call, CallResult, Load
from toolcell_proto.events import Event
from toolcell_proto.jobs import JobSpec
from toolcell_proto.tools import ToolsetSpec

_MESSAGES: dict[str, Any] = {
    "Call": Call,
    "CallResult": CallResult,
    "Event": Event,
    "JobSpec": JobSpec,
    "Load": Load,
    "ToolsetSpec": ToolsetSpec,
}


def json_schemas() -> dict[str, dict[str, Any]]:
    return {name: TypeAdapter(message).json_schema() for name, message in _MESSAGES.items()}


if __name__ == "__main__":
    print(json.dumps(json_schemas(), indent=2))
