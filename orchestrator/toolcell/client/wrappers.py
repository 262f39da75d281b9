"""Turns the methods of an `Async*` class into blocking ones, keeping their signatures and docstrings."""

from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from toolcell_runtime.ledger.connection import run_now

A = TypeVar("A")
P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


class BlockingWrapper(Generic[A]):
    def __init__(self, inner: A) -> None:
        self.inner = inner

    def __repr__(self) -> str:
        return repr(self.inner)


def blocking_as(
    wrap: Callable[[T], U], method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]]
) -> Callable[Concatenate[BlockingWrapper[A], P], U]:
    @wraps(method)
    def call(self: BlockingWrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> U:
        # By name, since a subclass may override the method.
        return wrap(run_now(getattr(self.inner, method.__name__)(*args, **kwargs)))

    return call


def blocking(
    method: Callable[Concatenate[A, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[BlockingWrapper[A], P], T]:
    return blocking_as(lambda value: value, method)


def iterating(
    method: Callable[Concatenate[A, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[BlockingWrapper[A], P], Generator[T, None, None]]:
    @wraps(method)
    def iterate(self: BlockingWrapper[A], /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        items = getattr(self.inner, method.__name__)(*args, **kwargs)
        try:
            while True:
                yield run_now(anext(items))
        except StopAsyncIteration:
            return
        finally:
            run_now(items.aclose())

    return iterate
