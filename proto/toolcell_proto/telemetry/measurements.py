"""What a call or a model step adds to the metrics."""

from typing import NamedTuple


class CallMeasurement(NamedTuple):
    tenant: str
    tool: str
    outcome: str
    seconds: float
    warm: bool


class TokenMeasurement(NamedTuple):
    model: str
    input_tokens: int
    output_tokens: int


Measurement = CallMeasurement | TokenMeasurement
