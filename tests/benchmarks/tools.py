"""The harder kinds of tool. Each still adds `a` and `b`, so that the answer can be checked.

They are plain functions, which every contender takes.
"""

import dataclasses
import time
import types
from typing import Literal

from script import take_effect, tool_calls

ROWS = "".join(f'{{"row": {n}, "city": "Zürich", "note": "shipped on time"}}\n' for n in range(400))[:20_000]


@dataclasses.dataclass
class Item:
    sku: str
    quantity: int
    price: float
    gift_wrap: bool = False


@dataclasses.dataclass
class Address:
    street: str
    city: str
    postcode: str
    country: Literal["GB", "IE", "FR", "DE", "US"] = "GB"


async def order(
    a: int,
    b: int,
    customer: str,
    items: list[Item],
    address: Address,
    priority: Literal["standard", "express", "overnight"] = "standard",
    note: str | None = None,
) -> int:
    """Place an order for a customer, reserve its stock, and return the order's number.

    Args:
        a: The number of the account that pays for the order.
        b: The order's position in the batch, from zero.
        customer: The customer's reference, as it appears on their invoices.
        items: The lines of the order. A product may appear only once.
        address: Where the parcel goes. It need not be the billing address.
        priority: How quickly to deliver. Overnight delivery needs a street address.
        note: Anything that the warehouse should know.
    """
    next(tool_calls)
    return a + b


def blocking(a: int, b: int) -> int:
    """Add two integers."""
    next(tool_calls)
    return a + b


async def large(a: int, b: int) -> str:
    """Add two integers, and list the rows."""
    next(tool_calls)
    return f"{a + b} {ROWS}"


def blocking_order(
    a: int,
    b: int,
    customer: str,
    items: list[Item],
    address: Address,
    priority: Literal["standard", "express", "overnight"] = "standard",
    note: str | None = None,
) -> str:
    next(tool_calls)
    return f"{a + b} {ROWS[:4000]}"


blocking_order.__doc__ = order.__doc__


def effect(a: int, b: int) -> int:
    """Add two integers.

    Args:
        a: The first.
        b: The second.
    """
    take_effect(a, b)
    time.sleep(0.02)  # As a service's answer takes a while to come.
    return blocking(a, b)


def named(name, function):
    copy = types.FunctionType(function.__code__, globals(), name, function.__defaults__)
    copy.__qualname__, copy.__doc__, copy.__annotations__ = name, function.__doc__, function.__annotations__
    return copy


KINDS = {
    "def": [named("add", blocking)],
    "large": [named("add", large)],
    "effect": [named("add", effect)],
    "many": [named(f"order_from_depot_{n}", order) for n in range(20)],
    "mix": [named(f"order_from_depot_{n}", blocking_order) for n in range(20)],
}
