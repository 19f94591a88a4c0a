"""The harder kinds of tool. Each still adds `a` and `b`, so that the answer can be checked."""

import dataclasses
from typing import Literal

from script import tool_calls

from creche.agents import tool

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


KINDS = {
    "def": [tool(name="add")(blocking)],
    "large": [tool(name="add")(large)],
    "many": [tool(name=f"order_from_depot_{n}")(order) for n in range(20)],
}
