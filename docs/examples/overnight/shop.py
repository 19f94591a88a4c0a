"""The tools of docs/overnight.md. This shop keeps its orders in a dict and its refunds in a file."""

from pathlib import Path

from creche.agents import ToolError, tool
from creche.supervisor import Allow, Ask, PermissionRequest

PRICES = {"A17": 24.0, "B20": 480.0, "C31": 12.5, "D44": 950.0, "E58": 35.0}


@tool(idempotent=True)
def look_up_order(order: str) -> str:
    """Say what was paid for an order."""
    if order not in PRICES:
        raise ToolError(f"there is no order {order}")
    return f"paid {PRICES[order]}"


def refund(order: str, amount: float) -> str:
    """Pay money back to the customer."""
    with Path("refunds.log").open("a") as log:
        log.write(f"{order} {amount}\n")
    return f"refunded {amount}"


def ask_about_large_refunds(request: PermissionRequest) -> Allow | Ask:
    is_large = request.call.name == "refund" and request.call.arguments["amount"] > 100
    return Ask("over 100") if is_large else Allow()
