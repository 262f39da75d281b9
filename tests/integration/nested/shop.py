import datetime
import os
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from toolcell import Permissions, ToolContext, ToolFailure, tool


class Line(BaseModel):
    item: str
    size: Literal["small", "large"] = "small"


class Receipt(BaseModel):
    items: list[str]
    day: datetime.date


@tool
def add(a: int, b: int = 1) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    return a + b


@tool(name="shop.order")
def order(lines: list[Line], day: datetime.date) -> Receipt:
    """Place an order."""
    return Receipt(items=[f"{line.size} {line.item}" for line in lines], day=day)


@tool
def echo(text: str):
    print("Nobody reads this.")
    return text


@tool
def stock(item: str) -> int:
    raise ToolFailure("unknown_item", f"We sell no {item}.", details={"have": ["tea"]})


@tool(retries=1)
def flaky(context: ToolContext) -> dict:
    if context.attempt == 1:
        raise ToolFailure("busy", retryable=True)
    return {"attempt": context.attempt, "user": context.context.get("user")}


@tool
def nap(seconds: float) -> str:
    time.sleep(seconds)
    return "awake"


@tool(permissions=Permissions(secrets=["SHOP_KEY"]))
def key_length(show: bool = False) -> int | str:
    if show:
        return os.environ["SHOP_KEY"]
    return len(os.environ["SHOP_KEY"])


@tool(permissions=Permissions(destructive=True))
def refund(order: int) -> str:
    return f"Refunded {order}."


@tool(permissions=Permissions(filesystem=True))
def shout(source: str, target: str) -> None:
    Path(target).write_text(Path(source).read_text().upper())
