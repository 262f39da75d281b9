from pydantic import BaseModel, ConfigDict


class Message(BaseModel):
    """An immutable value that travels between processes as JSON."""

    # A process uses few of the messages, so each is compiled on first use and not on import.
    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )
