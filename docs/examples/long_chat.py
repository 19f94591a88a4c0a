"""A chat that outlives its model's window and its process, with a review of what goes in and comes out.

    python long_chat.py [MODEL]

Each line of standard input is a turn. Run it again to go on. With no MODEL, a script stands in for one.
"""

import re
import sys

import structlog

from creche.agents import Agent, Request, SessionContext
from creche.agents.testing import ScriptedModel
from creche.supervisor import Allow, Deny, Pool, Review, Revise, Rewrite, Summarize

CARD = re.compile(r"\b\d{4}(?:[ -]?\d{4}){3}\b")


def instructions(session: SessionContext) -> str:
    return f"You help {session.metadata['customer']} with their orders. Be brief."


def review(seen: Review) -> Allow | Deny | Revise | Rewrite:
    if CARD.search(seen.text):  # An input or a tool's result is then never stored or sent with it.
        return Rewrite(CARD.sub("[card number]", seen.text))
    if seen.kind == "input" and "password" in seen.text.lower():
        return Deny("this chat takes no passwords")
    if seen.kind == "answer" and "guarantee" in seen.text.lower():
        return Revise("Promise nothing.")
    return Allow()


def stand_in(request: Request) -> str:
    last = request.messages[-1].content
    if "<transcript>" in last:
        return "The customer has asked about many orders."
    if "Promise nothing." in last:
        return "It should come tomorrow."
    return "I guarantee it for tomorrow." if last.startswith("When") else f"Noted: {last}"


def main(model: str | None = None) -> None:
    agent = Agent(model or ScriptedModel(stand_in), name="support", instructions=instructions)
    with Pool(journal="chat.db", review=review, compact=Summarize(at_tokens=2000)) as pool:
        chat = pool.create(agent, id="ada", metadata={"customer": "Ada"})
        for line in filter(None, map(str.strip, sys.stdin)):
            result = chat.run(line)
            print(result.output if result.status == "completed" else f"[{result.error or result.reason}]")
        print(f"[The record holds {len(chat.conversation)} messages.]")


if __name__ == "__main__":
    structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.stderr))
    main(*sys.argv[1:])
