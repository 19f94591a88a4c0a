"""Scoring results, and comparing two runs."""

import json

import pytest

from creche.agents import Agent, ConfigError
from creche.supervisor import Budget
from creche.supervisor.batch import diff, score


async def answered(desk, pairs, output="out.jsonl", **options):
    rows = (
        json.dumps({"id": n, "prompt": answer or "fail", "Gold": gold})
        for n, (answer, gold) in enumerate(pairs)
    )
    desk.write("\n".join(rows), "in.jsonl")
    desk.model.reply = lambda messages: next(it.content for it in messages if it.role == "user").replace(
        "fail", ""
    )
    await desk.run("in.jsonl", output, **options)
    return output


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.xlsx", "out.parquet"])
async def test_labels_get_an_interval_and_a_confusion_table_from_any_format(desk, output):
    pairs = [*[("Spam.", "spam")] * 8, ("spam", "ham"), ("", "ham"), ("eggs", "ham"), ("spam", "")]
    scored = score(
        await answered(desk, pairs, output, budget=Budget(prices={"*": (1000, 1000)})), expect="gold"
    )
    assert (scored.right, scored.total, scored.not_completed, scored.not_scored) == (8, 11, 1, 1)
    assert scored.interval == pytest.approx((0.4343, 0.9025), abs=1e-4)
    assert scored.confusion == {"ham": {"spam": 1, "(no answer)": 1, "(other)": 1}, "spam": {"spam": 8}}
    assert scored.cost == pytest.approx(0.015 * len(desk.model.asked))


@pytest.mark.parametrize(
    ("match", "right", "wrong"),
    [
        ("exact", [(" Yes ", "yes"), ("24.0", 24), ("true", True)], [("yes, it is", "yes"), ("007", "7")]),
        (
            "number",
            [("3 + 4 makes 7.", "7"), ("$1,234.50", 1234.5), ("12,5 kg", "12.5"), ("-$3", -3), ("A-17", 17)],
            [("7, or 8", 7), ("none", 0), ("-3", 3), ("1,234", "1.234")],
        ),
        (
            "contains",
            [("It is Paris, France", "paris"), ("首都は東京です", "東京"), ("It is 5.", "5")],
            [("I know", "no"), ("5.5", "5"), ("15", "5")],
        ),
    ],
)
async def test_the_ways_of_matching(desk, match, right, wrong):
    marks = score(await answered(desk, right + wrong), expect="gold", match=match).marks
    assert [mark.is_right for mark in marks.values()] == [True] * len(right) + [False] * len(wrong)


async def test_a_field_of_a_structured_answer_is_scored_within_a_tolerance(desk):
    desk.agent = Agent(desk.model, output_type={"type": "object"})
    output = await answered(desk, [('{"total": 1.104, "note": "x"}', "1.10")], "out.csv")
    options = {"expect": "gold", "match": "number", "field": "Total"}
    assert [score(output, **options, tolerance=it).right for it in (0, 0.004)] == [0, 1]
    for mistake, message in [
        ({"field": None}, "--field: total, note"),
        ({"field": "totl"}, "did you mean 'total'"),
        ({"expect": "glod"}, "did you mean 'gold'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            score(output, **options | mistake)


async def test_what_cannot_be_scored_is_named(desk):
    output = await answered(desk, [("1", "about ten")])
    with pytest.raises(ConfigError, match="row '0': the expected value 'about ten' is not one number"):
        score(output, expect="gold", match="number")
    with pytest.raises(ConfigError, match="not the results of `creche batch`"):
        score("in.jsonl", expect="gold")


async def test_a_diff_has_the_rows_that_differ_and_the_cost_of_those_in_both(desk):
    budget = Budget(prices={"*": (1000, 1000)})
    before = await answered(desk, [("=a", 0), ("b", 0), ("c", 0)], "before.csv", budget=budget)
    after = await answered(desk, [("=a", 0), ("B", 0)], "after.xlsx", budget=Budget(prices={"*": (0, 1000)}))
    found = diff(before, after)
    assert [(it.id, it.before, it.after) for it in found.changes] == [("1", "b", "B")]
    assert (found.shared, found.unshared, found.cost) == (2, (1, 0), pytest.approx((0.03, 0.01)))
