"""What all the requests of a process share: the models that have been built, and one event loop.

A model's client is tied to one event loop, so every request runs on the same one, in a background thread.
"""

import asyncio
import math
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache, lru_cache
from pkgutil import resolve_name
from typing import Any, TypeVar

from anyio.to_thread import current_default_thread_limiter
from pydantic_ai.models import Model

from toolcell.models.specs import provider_of
from toolcell_proto.jobs import ModelSpec

T = TypeVar("T")

_building = threading.Lock()
_starting = threading.Lock()


def model_for(spec: ModelSpec) -> Model:
    # A model with options is not cached: they can hold a whole script.
    return _build(spec) if spec.options else _named_model(spec.name)


def run_in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting:
        loop = _background_loop()
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


@lru_cache(maxsize=64)
def _named_model(name: str) -> Model:
    return _build(ModelSpec(name=name))


def _build(spec: ModelSpec) -> Model:
    with _building:  # A first use imports an SDK for seconds. Models already built do not wait for that.
        model: Model = resolve_name(provider_of(spec).builder)(spec)
        if "text_calls" in spec.options:
            from toolcell.models.text_calls import TextCallsModel

            model = TextCallsModel(model, spec)
    return model


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="model-requests", daemon=True).start()
    asyncio.run_coroutine_threadsafe(_lift_thread_limit(), loop).result()
    return loop


async def _lift_thread_limit() -> None:
    """Each Bedrock request blocks a thread, and anyio allows 40. The orchestrator's slots are the limit."""
    current_default_thread_limiter().total_tokens = math.inf
