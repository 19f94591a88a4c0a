"""Runs one busy program again and again, with Ctrl-C landing at a different spot each time.

Python looks for signals as a function begins and after a call into C. A profiler sees both, and calls the
signal's handler there as Python would. Each spot is printed first, so a hang names its spot.
"""

import dis
import gc
import signal
import sys
import tempfile

import trio

from creche.agents import Agent
from creche.agents.testing import ScriptedModel, call
from creche.supervisor import Allow, RateLimit, Rules, open_supervisor


async def look(page: int) -> str:
    """Look."""
    await trio.sleep(0)
    return "seen"


async def pay() -> str:
    """Pay."""
    return "paid"


async def hear(_):
    await trio.sleep(0)


def script(request):
    if any(message.role == "tool" for message in request.messages):
        return "ok"
    return call("pay") if request.messages[0].content == "pay" else [call("look", page=n) for n in (1, 2)]


async def program(agent, journal):
    async with open_supervisor(
        max_sessions=2,
        journal=journal,
        permission=Rules(allow=["look"], ask=["pay"]),
        rate_limits=RateLimit(max_concurrency=1),
        on_event=hear,
    ) as supervisor:
        async with supervisor.map(agent, ["go"] * 3, on_chunk=hear) as results:
            async for _ in results:
                pass
        session = await supervisor.spawn(agent, "pay")
        await session.send("more")
        await supervisor.decide((await session.result()).approvals[0].id, Allow())
        await session.result()
        async with session.stream("again") as events:
            async for _ in events:
                pass
        await (await supervisor.spawn(agent, "go")).cancel()
        await (await supervisor.create(agent, "go")).step()
        await supervisor.run(agent, "go")
        await supervisor.drain(5)


def looks_for_signals(frame, event):
    code, at = frame.f_code.co_code, frame.f_lasti
    begins = (
        event == "call" and code[at] == dis.opmap["RESUME"] and code[at + 1] & 3 < 2
    )  # Not after `await`.
    return begins or event == "c_return"


def run(durable, target=None):
    """Returns the spots that were passed, up to `target`."""
    passed, agent = {}, Agent(ScriptedModel(script), tools=[look, pay])

    def profile(frame, event, _):
        place = frame.f_back.f_code.co_qualname, frame.f_code.co_qualname, frame.f_lasti
        if (target is None or place == target[0]) and looks_for_signals(frame, event):
            spot = place, trio.lowlevel.currently_ki_protected()
            passed[spot] = None
            if spot == target:
                sys.setprofile(None)
                signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    async def main(journal):
        sys.setprofile(profile)
        try:
            await program(agent, journal)
        finally:
            sys.setprofile(None)

    with tempfile.TemporaryDirectory() as folder:
        try:
            trio.run(main, f"{folder}/runs.db" if durable else None)
        except KeyboardInterrupt:
            print("interrupted")
        else:
            assert target not in passed, "Ctrl-C was lost"
    gc.collect()
    return list(passed)


def sweep(durable, every):
    """Every spot where Ctrl-C is raised at once, and one in `every` of those where Trio holds it back."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run(durable)  # The first run imports.
    gc.freeze()
    gc.disable()  # Or other libraries' finalisers would be spots, at random.
    for number, spot in enumerate(run(durable)):
        if not spot[-1] or number % every == 0:
            print(spot, flush=True)
            run(durable, spot)


if __name__ == "__main__":
    sweep(sys.argv[1] == "sqlite", int(sys.argv[2]))
