"""Scripted agents that keep no state, so that any process can go on with one of their sessions."""

import trio

from creche.agents import Agent
from creche.agents.testing import ScriptedModel


def playing(*lines, latency=0):
    """A model that plays its first line to a new conversation, its second after one reply, and so on.

    Past the last line, it repeats the last message that it was sent.
    """

    def reply(request):
        turn = sum(message.role == "assistant" for message in request.messages)
        return lines[turn] if turn < len(lines) else request.messages[-1].content

    return ScriptedModel(reply, latency=latency)


def agent_playing(*lines, name="support", latency=0, **options):
    return Agent(playing(*lines, latency=latency), name=name, **options)


def said(messages):
    return [message.content for message in messages]


async def reaches(sessions, id, status, reason=None):
    """Wait until a session has this status, and return its `SessionInfo`."""
    with trio.fail_after(60):
        while True:
            info = await sessions.get(id)
            if info and info.status == status and reason in (None, info.reason):
                return info
            await trio.sleep(0.01)
