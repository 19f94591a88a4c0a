"""Every pass through a workflow's function takes the same course, whatever its tasks do between steps."""

import contextlib
import functools
import math
import random
import time

import pytest
import trio

from creche.agents import Agent
from creche.agents.testing import ScriptedModel
from creche.supervisor import Allow, Ask, Deny, Flow, Rewrite, open_sessions, open_supervisor, workflow


@contextlib.asynccontextmanager
async def submitted(function, **settings):
    """The `sessions` of a worker that has been given the function as the job `w`."""
    async with open_supervisor(agents=workflow(function, name="job"), **settings) as supervisor:
        await supervisor.sessions.submit("job", "go", id="w")
        with trio.fail_after(100_000):
            yield supervisor.sessions


async def output_of(function):
    async with submitted(function) as sessions:
        return (await sessions.result("w")).raise_for_status().output


async def race(**runners):
    """The name of the first to return."""
    winners = []

    async def run(name):
        await runners[name]()
        winners.append(name)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for name in runners:
            nursery.start_soon(run, name)
    return winners[0]


async def echo(name: str) -> str:
    await trio.lowlevel.checkpoint()
    return name


async def tick():
    while True:
        await trio.sleep(1)


# The function's own tasks.


@pytest.mark.parametrize("seed", range(40))
async def test_each_pass_of_a_random_program_repeats_the_last_and_goes_further(seed, autojump_clock):
    dice = random.Random(seed)
    moves = ["step", "step", "call", "lock", "limit", "send", "receive", "yield", "nest", "scope"]

    def program(depth):
        chosen = dice.choices(moves if depth else moves[:3], k=dice.randint(1, 4))
        return [(move, dice.uniform(100, 900), program(depth - 1) if depth else []) for move in chosen]

    branches, passes = [program(2) for _ in range(4)], []

    async def job(flow: Flow, _: str) -> None:
        trace, lock, limiter = [], trio.Lock(), trio.Semaphore(2)
        send, receive = trio.open_memory_channel(math.inf)
        passes.append(trace)

        async def play(name, moves, may_lock):
            for number, (move, seconds, inner) in enumerate(moves):
                here = f"{name}.{number}"
                trace.append(here)
                if move == "step":
                    await flow.sleep(here, seconds)
                elif move == "call":
                    await flow.call(here, echo, name=here)
                elif move in ("lock", "limit") and may_lock:
                    async with lock if move == "lock" else limiter:
                        await play(here, inner, may_lock=False)
                elif move == "send":
                    await send.send(here)
                elif move == "receive":
                    with contextlib.suppress(trio.WouldBlock):
                        trace.append(receive.receive_nowait())
                elif move == "yield":
                    await trio.lowlevel.checkpoint()
                elif move == "nest":
                    await race(**{key: functools.partial(play, here + key, inner, may_lock) for key in "ab"})
                elif move == "scope":
                    with trio.move_on_after(seconds):
                        await play(here, inner, may_lock=False)

        async with trio.open_nursery() as nursery:
            for number, branch in enumerate(branches):
                nursery.start_soon(play, str(number), branch, True)
        await flow.sleep("last", 100)

    await output_of(job)
    assert len(passes) > 1
    assert all(passes[-1][: len(trace)] == trace for trace in passes)


async def test_a_limiter_holds_across_passes(autojump_clock):
    at_work = []

    async def reply(request):
        at_work.append(at_work[-1] + 1 if at_work else 1)
        await trio.sleep(100 + 7 * len(at_work))
        at_work.append(at_work[-1] - 1)
        return "done"

    async def job(flow: Flow, _: str) -> None:
        limiter = trio.CapacityLimiter(3)

        async def branch(number):
            async with limiter:
                await flow.run(f"part {number}", agent, "go")

        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(branch, number)

    agent = Agent(ScriptedModel(reply))
    await output_of(job)
    assert max(at_work) == 3


async def test_a_sleep_between_steps_does_not_change_a_races_winner(autojump_clock):
    async def job(flow: Flow, _: str) -> str:
        finished = []

        async def branch(name, seconds, pause):
            await flow.sleep(name, seconds)
            await trio.sleep(pause)
            finished.append(name)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(branch, "a", 10, 0.01)
            nursery.start_soon(branch, "b", 100, 0)
        await flow.sleep("then", 100)
        return "".join(finished)

    assert await output_of(job) == "ab"


async def test_a_later_pass_skips_the_time_that_an_earlier_one_waited_between_steps(autojump_clock):
    async def job(flow: Flow, _: str) -> bool:
        await flow.sleep("first", 100)
        with trio.move_on_after(250) as scope:
            await tick()
        for number in range(3):
            await flow.sleep(f"nap {number}", 100)
        return scope.cancelled_caught

    assert await output_of(job) is True
    assert trio.current_time() == pytest.approx(650, abs=0.1)


async def test_a_task_that_never_rests_does_not_hold_up_a_replay(autojump_clock):
    async def job(flow: Flow, _: str) -> None:
        async def calls():
            for number in range(3):
                await flow.call(f"call {number}", lambda: None)

        await race(tick=tick, calls=calls)
        await flow.sleep("then", 100)

    await output_of(job)
    assert trio.current_time() == pytest.approx(100, abs=0.1)


async def test_one_that_a_deploy_adds_holds_it_up_once(autojump_clock):
    async def job(flow: Flow, _: str) -> None:
        async def steps():
            for number in range(3):
                await flow.call(f"call {number}", lambda: None)
            await flow.sleep("then", 100)

        await (race(tick=tick, steps=steps) if trio.current_time() > 50 else steps())

    await output_of(job)
    assert trio.current_time() == pytest.approx(160, abs=1)


# What comes while it is unloaded.


@pytest.mark.parametrize("first", ["yes", "no"])
async def test_of_two_signals_in_one_instant_the_first_wins_and_the_other_stays(first, autojump_clock):
    async def job(flow: Flow, _: str) -> list[str]:
        async def answer(turn):
            waits = {it: functools.partial(flow.wait, f"{it} {turn}", signal=it) for it in ("yes", "no")}
            return await race(**waits)

        return [await answer(1), await answer(2)]

    order = sorted(["yes", "no"], key=lambda name: name != first)
    async with submitted(job) as sessions:
        await trio.sleep(5)
        for name in order:
            await sessions.signal("w", name)
        assert (await sessions.result("w")).output == order


@pytest.mark.parametrize(("sent_at", "winner"), [(90, "signal"), (110, "timer")])
async def test_a_race_that_no_worker_saw_goes_by_when_each_thing_came(sent_at, winner, tmp_path, monkeypatch):
    async def job(flow: Flow, _: str) -> str:
        return await race(timer=lambda: flow.sleep("timer", 100), signal=lambda: flow.wait("signal"))

    def set_time(seconds):
        monkeypatch.setattr("time.time", lambda: now() + seconds)

    now, path = time.time, tmp_path / "runs.db"
    async with submitted(job, journal=path) as sessions:
        await sessions.result("w", through_waits=False)
    set_time(sent_at)
    async with open_sessions(path) as sessions:
        await sessions.signal("w", "signal")
    set_time(200)
    async with submitted(job, journal=path) as sessions:
        assert (await sessions.result("w")).output == winner


# Deadlines.


@pytest.mark.parametrize("seconds", [5, 5000])
async def test_a_deadline_around_no_step_fires(seconds, autojump_clock):
    async def job(flow: Flow, _: str) -> str:
        async def give_up():
            with trio.move_on_after(seconds):
                await trio.Event().wait()

        return await race(signal=lambda: flow.wait("never"), patience=give_up)

    assert await output_of(job) == "patience"
    assert trio.current_time() == pytest.approx(seconds, abs=0.1)


@pytest.mark.parametrize(
    ("at_first", "then", "ends_at"),
    [(math.inf, 5, 15), (math.inf, 500, 510), (100, math.inf, 1000), (100, 500, 510), (20, 30, 40)],
)
async def test_a_deadline_that_is_moved_fires_at_its_new_time(at_first, then, ends_at, autojump_clock):
    async def job(flow: Flow, _: str) -> None:
        with trio.move_on_after(at_first) as scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(flow.sleep, "long", 1000)
                await flow.sleep("short", 10)
                scope.deadline = trio.current_time() + then

    await output_of(job)
    assert trio.current_time() == pytest.approx(ends_at, abs=0.1)


async def test_branches_behind_a_limiter_under_a_distant_deadline_are_unloaded(autojump_clock):
    async def job(flow: Flow, _: str) -> None:
        async def branch(name):
            async with limiter:
                await flow.wait(name)

        limiter = trio.CapacityLimiter(1)
        with trio.move_on_after(5000):
            await race(a=lambda: branch("a"), b=lambda: branch("b"))

    async with submitted(job) as sessions:
        assert (await sessions.result("w", through_waits=False)).reason == "signal"
        assert (await sessions.result("w")).status == "completed"
    assert trio.current_time() == pytest.approx(5000, abs=0.1)


async def test_a_deadline_around_several_steps_outlives_their_passes(autojump_clock):
    async def job(flow: Flow, _: str) -> None:
        with trio.move_on_after(1000):
            for number in range(5):
                await flow.sleep(f"nap {number}", 300)

    await output_of(job)
    assert trio.current_time() == pytest.approx(1000, abs=0.1)


async def test_a_scope_that_expired_between_steps_does_so_in_every_pass(autojump_clock):
    async def job(flow: Flow, _: str) -> bool:
        with trio.move_on_after(10) as scope:
            await flow.sleep("first", 8)
            await trio.sleep(3)
        await flow.sleep("then", 1000)
        return scope.cancelled_caught

    assert await output_of(job) is True


@pytest.mark.parametrize(("whole", "each"), [(50, 15), (500, 200)])
async def test_an_outer_deadline_fires_at_the_same_step_in_every_pass(whole, each, autojump_clock):
    async def job(flow: Flow, _: str) -> int:
        with trio.move_on_after(whole):
            for tries in range(10):
                with trio.move_on_after(each):
                    await flow.wait(f"try {tries}")
        await flow.sleep("then", 100)
        return tries

    assert await output_of(job) == whole // each
    assert trio.current_time() == pytest.approx(whole + 100, abs=0.1)


async def test_a_shield_keeps_no_workflow_from_being_unloaded_or_cancelled(autojump_clock):
    async def job(flow: Flow, _: str) -> None:
        async def follower():
            with trio.CancelScope(shield=True):
                await has_come.wait()
                await flow.call("hang", trio.sleep_forever)

        has_come = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(follower)
            with trio.CancelScope(shield=True):
                await flow.wait("go")
            has_come.set()

    async with submitted(job) as sessions:
        assert (await sessions.result("w", through_waits=False)).reason == "signal"
        await sessions.signal("w", "go")
        await trio.sleep(1)
        assert [step.status for step in await sessions.steps("w")] == ["done", "open"]
        await sessions.cancel("w")
        assert (await sessions.result("w")).status == "cancelled"


async def test_a_step_whose_deadline_a_deploy_takes_away_is_tried_again(autojump_clock):
    async def job(flow: Flow, _: str) -> None:
        with trio.move_on_after(10 if trio.current_time() < 50 else math.inf):
            await flow.sleep("nap", 30)
        await flow.sleep("then", 100)

    await output_of(job)
    assert trio.current_time() == pytest.approx(140, abs=0.1)


# Values under review.


def on_receipts(verdict):
    return lambda review: verdict if "receipt" in review.text else Allow()


async def test_resuming_does_not_repeat_a_call_whose_value_was_withheld(autojump_clock):
    paid = []

    async def pay() -> str:
        paid.append(1)
        return "receipt"

    async def job(flow: Flow, _: str) -> str:
        return await flow.call("pay", pay)

    async with submitted(job, review=on_receipts(Deny("no"))) as sessions:
        await sessions.result("w")
        await sessions.resume("w")
        assert ((await sessions.result("w")).status, paid) == ("failed", [1])


@pytest.mark.parametrize("step", ["call", "wait"])
async def test_a_held_value_stops_only_its_step_and_outlives_a_failure(step, autojump_clock):
    paid, is_down = [], True

    async def pay() -> str:
        paid.append(1)
        return "receipt"

    async def check() -> None:
        assert not is_down

    async def job(flow: Flow, _: str) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(*((flow.call, "pay", pay) if step == "call" else (flow.wait, "pay")))
            await flow.sleep("later", 100)
            await flow.call("check", check)

    async with submitted(job, review=on_receipts(Ask("look"))) as sessions:
        await sessions.signal("w", "pay", "receipt")
        failed = await sessions.result("w")
        assert (failed.status, failed.unknown_calls, await sessions.approvals()) == ("failed", [], [])
        is_down = False
        await sessions.resume("w")
        (approval,) = (await sessions.result("w", through_waits=False)).approvals
        await sessions.decide(approval.id, Allow())
        assert ((await sessions.result("w")).status, len(paid)) == ("completed", step == "call")


async def test_a_signals_value_that_is_rewritten_as_json_stays_a_value(autojump_clock):
    async def job(flow: Flow, _: str) -> str:
        return (await flow.wait("pay"))["text"]

    async with submitted(job, review=on_receipts(Rewrite('{"text": "[gone]"}'))) as sessions:
        await sessions.signal("w", "pay", {"text": "receipt"})
        assert (await sessions.result("w")).output == "[gone]"
