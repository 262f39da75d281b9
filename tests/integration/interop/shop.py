import time
from enum import StrEnum
from pathlib import Path

from pydantic import BaseModel, Field

from toolcell import Image, Permissions, ToolContext, ToolFailure, tool


class Speed(StrEnum):
    SLOW = "slow"
    FAST = "fast"


class Line(BaseModel):
    item: str
    count: int = Field(default=1, ge=1, description="How many.")


@tool(name="shop.order", idempotent=True)
def order(lines: list[Line], speed: Speed = Speed.SLOW, note: str | None = None) -> dict:
    """Place an order.

    Args:
        lines: What to buy.
        speed: How to ship it.
    """
    print("ordering")
    return {"items": sum(line.count for line in lines), "speed": speed, "note": note}


@tool
def whoami(ctx: ToolContext) -> str:
    """Name the customer."""
    if "customer" not in ctx.context:
        raise ToolFailure("anonymous", "Nobody is signed in.")
    return ctx.context["customer"]


@tool
def logo() -> list:
    return ["Ours:", Image(data=b"\xff\xfe\xfd png")]


@tool
def wait() -> None:
    time.sleep(600)


@tool(permissions=Permissions(destructive=True))
def refund(order_id: int) -> str:
    return f"refunded {order_id}"


@tool(permissions=Permissions(network=["rates.invalid"], require_approval=True))
def rates() -> None: ...


@tool(permissions=Permissions(filesystem=True))
def append(name: str, text: str) -> str:
    with Path(name).open("a") as file:
        file.write(text)
    return Path(name).read_text()
