"""An entry of the setting `prices`."""

from pydantic import BaseModel, ConfigDict, NonNegativeFloat


class Price(BaseModel):
    """US dollars for a million tokens. With no price of their own, cached tokens cost as input does."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    input: NonNegativeFloat
    output: NonNegativeFloat
    cache_read: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None
