"""What a request used and cost. pydantic-ai evens out the providers' ways of counting tokens.

Prices are those that came with the installed genai-prices, or the operator's own. Nothing is fetched.
"""

import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from genai_prices import calc_price
from genai_prices.types import ModelPrice, PriceCalculation
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import StreamedResponse
from pydantic_ai.usage import RequestUsage

from toolcell.models.exchange import ChatRequest
from toolcell.models.specs import model_name, provider_name, provider_of
from toolcell_proto.jobs import ModelSpec, Usage
from toolcell_runtime.prices import Price

# A base URL for one of these may be a self-hosted server, where an open-weight model has no list price.
_IMITATED = ("openai", "openai-responses", "google", "google-interactions")
_OPEN_WEIGHTS = re.compile("gpt-oss|gemma", re.IGNORECASE)


def usage_of(response: ModelResponse, request: ChatRequest) -> Usage:
    tokens = response.usage
    cost = None if tokens.unmeasured_requests else _cost(response, request.model, request.price)
    return Usage(
        requests=1,
        input_tokens=tokens.input_tokens,
        output_tokens=tokens.output_tokens,
        cached_tokens=tokens.cache_read_tokens,
        thinking_tokens=tokens.output_reasoning_tokens,
        cost=None if cost is None else float(cost),
    )


def usage_so_far(stream: StreamedResponse | None, request: ChatRequest) -> Usage:
    """Of a request in flight. It does not count as a request until the provider has reported tokens."""
    if stream is None or not stream.usage.total_tokens:
        return Usage()
    return usage_of(ModelResponse([], usage=stream.usage, model_name=stream.model_name), request)


def has_listed_price(model: ModelSpec) -> bool:
    return _listed_cost(ModelResponse([], usage=RequestUsage(input_tokens=1)), model) is not None


def _cost(response: ModelResponse, model: ModelSpec, price: Price | None) -> Decimal | None:
    if price is not None:
        rates = {f"{kind}_mtok": Decimal(str(rate)) for kind, rate in price if rate is not None}
        with suppress(ValueError):  # The server's counts contradict each other.
            return ModelPrice(**rates).calc_price(response.usage)["total_price"]
        return None
    if response.usage.cost is not None:  # A router says what it charged.
        return response.usage.cost
    return _listed_cost(response, model)


def _listed_cost(response: ModelResponse, model: ModelSpec) -> Decimal | None:
    provider, asked = provider_of(model), model_name(model)
    url = provider.url
    sellers: list[dict[str, Any]] = [{"provider_api_url": url}] if url else []
    if provider.priced_as and not (url and provider_name(model) in _IMITATED and _OPEN_WEIGHTS.search(asked)):
        sellers.append({"provider_id": provider.priced_as})
    elif not url and provider.url_variable == "OPENAI_BASE_URL":
        sellers.append({"provider_id": "openai"})
    # The name in the reply comes first: an alias or a deployment can stand for any model.
    for name in filter(None, (response.model_name, asked)):
        for seller in sellers:
            with suppress(LookupError, ValueError):
                price: PriceCalculation = calc_price(
                    response.usage,
                    name,
                    genai_request_timestamp=response.timestamp,
                    price_context=response.provider_details,
                    **seller,
                )
                return price.total_price
    return None
