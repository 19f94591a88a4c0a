"""Random stories in the simulated world. CRECHE_STORIES=5000 tells that many new ones."""

import os

import pytest
import trio
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from creche.supervisor import JournalError
from simulation import FAULTS, SERVED_TOOLS, TOOLS, simulate

STORIES = int(os.environ.get("CRECHE_STORIES", 0))

names = st.sampled_from("aabc")


def plans(tools):
    turns = st.lists(st.sampled_from(tools), min_size=1, max_size=3).map(",".join)
    return st.lists(turns, min_size=1, max_size=3).map(" ".join)


mishaps = st.one_of(
    st.tuples(st.just("fault"), st.sampled_from(FAULTS), st.integers(1, 4)),
    st.sampled_from([("crash",), ("crash",), ("stop",), ("fill the disk",), ("drain", 0), ("drain", 0.3)]),
)
decisions = st.tuples(st.just("decide"), st.booleans(), st.sampled_from([1, None]))
spawns = st.tuples(st.just("spawn"), names, plans(TOOLS), st.sampled_from([False, False, True]))
actions = st.one_of(
    spawns,
    st.tuples(st.sampled_from(["send", "chat"]), names),
    st.tuples(st.just("cancel"), names),
    st.tuples(st.just("run"), names, st.sampled_from([0.01, 0.4, 100])),
    decisions,
    mishaps,
)
submissions = st.tuples(st.just("submit"), names, plans(SERVED_TOOLS), st.sampled_from([False, False, True]))
served_actions = st.one_of(
    submissions,
    st.tuples(st.sampled_from(["signal", "signal", "wake", "wake", "cancel_by_id"]), names),
    decisions,
    mishaps,
)

leaves = st.one_of(
    st.tuples(
        st.just("agent"), plans(["charge", "look", "refund", "broken", "nap", "team"]), st.integers(0, 1)
    ),
    st.sampled_from([("pay",), ("pay",), ("sleep",), ("raise",)]),
)
nodes = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(["each", "all", "race"]), st.lists(inner, min_size=2, max_size=3)),
        st.tuples(st.just("map"), st.lists(inner, max_size=3), st.integers(0, 2)),
        st.tuples(st.just("try"), inner),
    ),
    max_leaves=8,
)
plantings = st.tuples(st.just("plant"), names, nodes)
tree_actions = st.one_of(
    plantings,
    st.tuples(st.sampled_from(["fell", "replant", "replant"]), names),
    st.tuples(st.just("prune"), names, st.integers(0, 9)),
    decisions,
    mishaps,
)


def steps(actions):
    """Each is an action, the process that it befalls, and the wait until the next."""
    waits = st.sampled_from([0, 0, 0.001, 0.01, 0.03, 0.1, 0.3, 0.6, 2])
    return st.tuples(actions, st.sampled_from([0, 0, 1]), waits)


def stories(beginnings, actions):
    return st.builds(
        list.__add__,
        st.lists(steps(beginnings), min_size=1, max_size=3),
        st.lists(steps(actions), min_size=5, max_size=30),
    )


def told(story):
    async def tell(world):
        for (action, *arguments), number, wait in story:
            process = await world.process(number)
            if action == "fault":
                world.faults += [arguments[0]] * arguments[1]
            elif action not in ("crash", "stop", "fill the disk"):
                process.start(action, *arguments)
            elif not world.path:
                pass  # These would lose everything.
            elif action == "crash":
                process.crash()
            elif action == "stop":
                await process.stop()
            else:
                process.failing_writes += 1
            await trio.sleep(wait)

    return tell


many_stories = settings(
    max_examples=STORIES or 30,
    derandomize=not STORIES,
    database=None,
    deadline=None,
    phases=set(Phase) if STORIES else [Phase.generate],  # Shrinking a story takes minutes.
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.timeout(0 if STORIES else 180)
@pytest.mark.parametrize("journal", [False, True], ids=["in memory", "journaled"])
@many_stories
@given(story=stories(spawns, actions), seed=st.integers(0, 999))
def test_the_invariants_hold_whatever_happens(journal, story, seed):
    simulate(told(story), seed=seed, journal=journal)


@pytest.mark.timeout(0 if STORIES else 180)
@pytest.mark.parametrize("journal", [False, True], ids=["in memory", "journaled"])
@many_stories
@given(story=stories(submissions, served_actions), seed=st.integers(0, 999))
def test_they_hold_where_supervisors_answer_for_the_sessions(journal, story, seed):
    simulate(told(story), seed=seed, journal=journal, served=True)


@pytest.mark.timeout(0 if STORIES else 180)
@pytest.mark.parametrize("journal", [False, True], ids=["in memory", "journaled"])
@many_stories
@given(story=stories(plantings, tree_actions), seed=st.integers(0, 999))
def test_they_hold_for_trees_of_workflows_which_leave_no_orphan(journal, story, seed):
    simulate(told(story), seed=seed, journal=journal, served=True)


def test_a_seed_replays_its_story_exactly():
    story = [
        (("spawn", "a", "board,flaky charge"), 0, 0),
        (("spawn", "b", "team,look"), 1, 0.3),
        (("chat", "a"), 1, 0.3),
        (("crash",), 0, 0),
    ]
    first, again, other = (simulate(told(story), seed=seed).history for seed in (1, 1, 2))
    assert first == again != other


# Stories that once broke an invariant.


def test_mail_does_not_overtake_earlier_mail_from_another_process():
    async def story(world):
        here, there = await world.process(0), await world.process(1)
        await here.spawn("a", "slow")
        await there.send("a")
        await here.send("a")

    for seed in range(5):
        texts = [message.content for message in simulate(story, seed=seed).results["a"]]
        assert texts.index("mail 0") < texts.index("mail 1")


def test_a_call_that_is_stopped_before_it_is_sent_is_not_counted():
    race = ("race", [("map", [], 0), ("agent", "charge", 0), ("map", [("pay",)], 0)])
    story = [(("plant", "a", race), 0, 0.001), (("fell", "a"), 0, 0), (("drain", 0), 0, 0)]
    for seed in range(90, 100):
        simulate(told(story), seed=seed, journal=False, served=True)


def test_a_job_whose_input_was_never_written_is_refused_and_can_be_given_again():
    async def story(world):
        process = await world.process()
        world.after_write = lambda _: setattr(process, "failing_writes", int(world.writes == 1))
        with pytest.raises(JournalError, match="the disk is full"):
            await process.spawn("a", "charge")
        assert await process.supervisor.get("a") is None

    assert simulate(story).results["a"][0].content == "plan a charge"
