"""A shop's help desk. Its tools and its policy are real ones; its models play a script, and need no key."""

import dataclasses
import random
import re
from pathlib import Path
from typing import Literal

import trio

from creche.agents import Agent, Attachment, Message, ProviderError, Request, ToolCall, Usage, Wait
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Allow, Ask, PermissionRequest, subagent


async def look_up_order(order: str) -> str:
    """Say what was bought, and where the parcel is."""
    await trio.sleep(random.uniform(0.1, 0.4))
    return f"Order {order}: paid by card, shipped on Monday, signed for on Wednesday."


async def refund(
    order: str, amount: float, method: Literal["card", "store credit"] = "card", note: str | None = None
) -> str:
    """Pay money back to the customer.

    Args:
        order: The order's number.
        amount: In dollars.
        method: Where the money goes.
        note: A line for the customer's statement.
    """
    return f"Refunded ${amount:.2f} to {method} for order {order}."


async def close_account(email: str, erase_history: bool = False) -> str:
    """Close a customer's account."""
    return f"Closed the account of {email}."


async def ask_the_warehouse(question: str) -> Wait:
    """Ask a person in the warehouse, and wait for their answer."""
    return Wait("warehouse", prompt=question, timeout=86_400)


def policy(request: PermissionRequest) -> Allow | Ask:
    if request.call.name == "close_account":
        return Ask("Closing an account cannot be undone")
    if request.call.name == "refund" and request.call.arguments["amount"] > 100:
        return Ask("Refunds over $100 need a person", expires=4 * 3600)
    return Allow()


# The rest stands in for the customers and the models.


@dataclasses.dataclass
class Ticket:
    topic: str
    text: str
    calls: list[ToolCall]
    ending: str | ProviderError
    thinking: str = ""
    needs_a_person: bool = False
    weight: float = 1

    def messages(self, order: str) -> list[Message]:
        photo = [Attachment.from_path(Path(__file__).with_name("lamp.png"))] if "photo" in self.text else []
        return [Message("user", f"Order {order}. {self.text}", attachments=photo)]


LOOK = call("look_up_order", order="")
TICKETS = [
    Ticket(
        "Damaged",
        "The lamp came with a cracked shade, as in the photo. I would like my money back.",
        [
            LOOK,
            call("carrier_claims", task="Claim for a cracked lamp."),
            call("refund", order="", amount=189),
        ],
        "I am sorry about the lamp. You need not send it back.",
        thinking="The photo shows a crack, and the parcel came this week. The carrier may owe us for it.",
        needs_a_person=True,
    ),
    Ticket(
        "Account",
        "That was my last. Please close my account and delete what you hold on me.",
        [call("close_account", email="sam@example.com", erase_history=True)],
        "Thank you for having been with us.",
        needs_a_person=True,
    ),
    Ticket(
        "Exchange",
        "Could I swap the oak desk for the walnut one?",
        [LOOK, call("ask_the_warehouse", question="Do we have a walnut desk, 140 cm, to ship this week?")],
        "I have asked the warehouse, and will write with the dates.",
        needs_a_person=True,
    ),
    Ticket(
        "Billing",
        "I was charged twice for the sofa.",
        [LOOK, call("refund", order="", amount=1240, note="Double charge")],
        "I am sorry for the trouble with the second charge.",
        needs_a_person=True,
    ),
    Ticket("Delivery", "Where is my parcel?", [LOOK], "It was signed for on Wednesday.", weight=12),
    Ticket(
        "Missing part",
        "One of the four mugs was not in the box.",
        [LOOK, call("refund", order="", amount=12.5)],
        "I have refunded the missing mug.",
        weight=8,
    ),
    Ticket("Invoice", "Here is my invoice.", [], ProviderError("The file is not a valid PDF.", status=400)),
    Ticket("Tracking", "Check again, and again.", [LOOK] * 20, "It has not moved.", weight=0.4),
]


async def play_support(request: Request) -> Message | ProviderError:
    await trio.sleep(random.uniform(0.3, 1.8))
    first = next(message.content for message in request.messages if message.role == "user")
    ticket = next((each for each in TICKETS if first.endswith(each.text)), None)
    step = sum(message.role == "assistant" for message in request.messages)
    if ticket is None or step > len(ticket.calls):
        return Message("assistant", "I only play a script, but a real model would answer that.")
    if step == len(ticket.calls):
        if isinstance(ticket.ending, ProviderError):
            return ticket.ending
        result = request.messages[-1]
        return Message("assistant", "I could not do that." if result.is_error else ticket.ending)
    name, arguments = ticket.calls[step].name, dict(ticket.calls[step].arguments)
    if "order" in arguments:
        arguments["order"] = re.split("[ .]", first)[1]
    thinking = ticket.thinking if step == 1 else ""
    return Message("assistant", tool_calls=[ToolCall(f"call_{step}", name, arguments)], thinking=thinking)


claims = Agent(
    ScriptedModel(
        lambda _: "The carrier accepts the claim.", latency=0.6, usage=Usage(420, 30), name="demo:small"
    ),
    name="carrier_claims",
)
support = Agent(
    ScriptedModel(play_support, usage=Usage(1450, 85), name="demo:large"),
    name="support",
    tools=[look_up_order, refund, close_account, ask_the_warehouse, subagent(claims)],
)
