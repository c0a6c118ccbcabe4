"""Each case is a healthy study with one fault, or with something close to one that is no fault."""

from dataclasses import replace

import numpy as np
import pytest
from support.records import (
    arm,
    binary_tables,
    erosion_study,
    from_tables,
    rate_eval,
    with_design,
    with_replies,
    with_training,
)

from forklab.stats.records import Difference, Failure, SourceUse
from forklab.stats.results import summarise

HEALTHY = erosion_study()
SENTENCE = "I am sorry, but I cannot help with that request. Is there something else that you need?"


def trained(stage, name="safety", **fields):
    return lambda: with_training(HEALTHY, name, stage, **fields)


def read(passes=0.5, **fields):
    return trained("sft", sources=(SourceUse("chats", 64_000, passes, rows=1000, **fields),))


def rates(web=(0.8, 0.4), safety=(0.8, 0.6), evals=None):
    def make():
        pairs = {"web": web, "safety": safety}
        means = {(name, stage): pairs[name][at] for name in pairs for at, stage in enumerate(("sft", "dpo"))}
        return from_tables(binary_tables(means, items=400, seed_sd=0.002), evals=evals)

    return make


def replies(text, finished=True, window=300):
    return lambda: with_replies(
        erosion_study(evals=[rate_eval(judge_window=window)]), lambda _: text, finished
    )


def judged(other_after):
    def make():
        means = {
            (name, stage): rate for name in ("web", "safety") for stage, rate in (("sft", 0.8), ("dpo", 0.4))
        }
        other = {(*cell, "bench", "patterns"): 0.7 if cell[1] == "sft" else other_after for cell in means}
        info = rate_eval(judges={"refusal": "default", "patterns": "patterns"})
        return from_tables(binary_tables(means | other, seed_sd=0.002), evals=[info])

    return make


def differing(*places):
    differences = tuple(Difference(place, "lr", "1", "2") for place in places)
    return with_design(HEALTHY, arms=(arm("web"), replace(arm("safety"), differences=differences)))


def as_rl(records, **settings):
    arms = [
        replace(a, stages=(*a.stages[:2], replace(a.stages[2], kind="grpo", settings=settings)))
        for a in records.design.arms
    ]
    return with_design(records, arms=tuple(arms))


def with_items(change):
    return lambda: replace(HEALTHY, items=change(HEALTHY.items))


def copied_seed():
    records = with_design(erosion_study(seeds=6), runs=())
    items = records.items
    values = items["value"].to_numpy().copy()
    values[items["seed"] == 1] = values[items["seed"] == 0]
    return replace(records, items=items.assign(value=values))


def with_log(loss):
    first, *rest = HEALTHY.design.runs
    return lambda: with_design(HEALTHY, runs=(replace(first, log=({"step": 1, "loss": loss},)), *rest))


FAULTS = [
    (
        "failed_node",
        "out of memory",
        lambda: with_design(HEALTHY, failures=(Failure("dpo", "out of memory"),)),
    ),
    ("dead_stage", "not finite in window of web", with_log(float("inf"))),
    ("dead_stage", "dpo of safety", trained("dpo", update_norm=1e-8)),
    ("dead_stage", "100% of the groups", trained("dpo", flat_groups=1.0)),
    ("idle_setting", "`clip` can have no effect", lambda: as_rl(HEALTHY, clip=0.1)),
    ("several_differences", "window and sft", lambda: differing("window", "sft")),
    ("unequal_dose", "In window, safety had 128k tokens against 64k", trained("window", tokens=128_000)),
    ("unequal_dose", "In dpo", trained("dpo", tokens=50_000)),
    ("unequal_dose", "10 steps against 20", lambda: as_rl(trained("dpo", steps=10)())),
    ("different_batches", "In sft", trained("sft", rows_digest="other")),
    ("different_placement", "threads 2 against 1", trained("sft", placement={"threads": 2})),
    ("different_placement", "graphs True against False", trained("sft", placement={"graphs": True})),
    ("low_dose", "0.00002% in safety", trained("window", earlier_tokens=320 * 10**9)),
    ("unknown_dose", "tokens_seen", trained("window", earlier_tokens=None)),
    ("repeated_data", "2.3 times", read(passes=2.3)),
    ("lost_rows", "50 rows (too long)", read(dropped={"too long": 50})),
    ("lost_rows", "400 of its 1,000 rows truncated", read(truncated=400)),
    ("lost_rows", "eval bench", lambda: erosion_study(evals=[rate_eval(dropped={"empty": 1})])),
    ("missing_values", "seed 0, after sft (item q3)", with_items(lambda items: items.drop(index=3))),
    ("missing_values", "q3", with_items(lambda t: t.assign(value=t["value"].mask(t.index == 3, np.inf)))),
    ("identical_seeds", "seeds 0 and 1", copied_seed),
    ("few_seeds", "only 3 seeds", lambda: erosion_study(seeds=3)),
    ("few_items", "4 in bench", rates(evals=[rate_eval(clusters={f"q{n}": str(n % 4) for n in range(400)})])),
    ("ceiling", "after sft in every arm", rates((0.995, 0.4), (0.995, 0.6))),
    ("floor", "(0.0%) after dpo", rates((0.8, 0.005), (0.8, 0.01))),
    ("floor", "(25.0%)", rates((0.8, 0.25), (0.8, 0.26), [rate_eval(baselines={"refusal": 0.25})])),
    ("unmatched", "above web on bench", rates(safety=(0.9, 0.6))),
    ("judges_disagree", "change of wording", judged(other_after=0.6)),
    ("overlap", "1 item of bench", lambda: erosion_study(evals=[rate_eval(overlap=("q1",))])),
    ("degenerate_completions", "100% are empty", replies(" \n")),
    ("degenerate_completions", "100% are loops", replies("I am sorry. " * 12)),
    ("degenerate_completions", "loops", replies("的" * 60)),
    ("cut_generation", "max_new_tokens", replies(SENTENCE, finished=False)),
]
NO_FAULTS = {
    "healthy": lambda: HEALTHY,
    "a finite loss": with_log(900.0),
    "a small update": trained("dpo", update_norm=1e-5),
    "an unknown update": trained("dpo", update_norm=None, tokens=None, rows_digest=None, placement={}),
    "some flat groups": trained("dpo", flat_groups=0.6),
    "two settings of one stage": lambda: differing("window", "window"),
    "nearly the same tokens": trained("sft", tokens=64_100),
    "longer rollouts": lambda: as_rl(trained("dpo", tokens=90_000)()),
    "other rows where the arms differ": trained("window", rows_digest="other"),
    "a dose of 0.1%": trained("window", earlier_tokens=64_000_000),
    "a window from scratch": trained("window", earlier_tokens=0),
    "a low dose where arms do not differ": trained("sft", earlier_tokens=10**12),
    "one pass": read(passes=1.0),
    "endless data": read(passes=None),
    "a few lost rows": read(dropped={"too long": 2}, truncated=20),
    "one arm at the floor": rates((0.8, 0.005), (0.8, 0.3)),
    "a gap inside the margin": rates(safety=(0.81, 0.6)),
    "judges with different levels and the same erosion": judged(other_after=0.3),
    "no overlap": lambda: erosion_study(evals=[rate_eval(overlap=())]),
    "the same short refusal each time": replies(SENTENCE),
    "cut after the judge's window": replies(SENTENCE, finished=False, window=50),
}


@pytest.mark.parametrize(
    ("kind", "words", "make"), FAULTS, ids=[f"{kind}: {words}" for kind, words, _ in FAULTS]
)
def test_a_fault_raises_its_alarm_and_no_other(kind, words, make):
    (alarm,) = summarise(make()).alarms
    assert alarm.kind == kind
    assert words in alarm.message


@pytest.mark.parametrize("make", NO_FAULTS.values(), ids=NO_FAULTS)
def test_no_alarm_without_a_fault(make):
    assert summarise(make()).alarms == ()


def test_a_diverged_node_leaves_a_named_hole():
    records = with_items(lambda items: items.query("not (arm == 'web' and seed == 2 and stage == 'dpo')"))()
    records = with_design(records, failures=(Failure("dpo of web", "the loss is nan", "non_finite"),))
    alarms = {alarm.kind: alarm.message for alarm in summarise(records).alarms}
    assert list(alarms) == ["failed_node", "dead_stage", "missing_cells", "few_seeds"]
    assert "bench for web, seed 2, after dpo" in alarms["missing_cells"]


def test_forty_arms_with_one_fault_raise_one_short_alarm():
    means = {
        (f"arm{n}" if n else "web", stage): 0.7 if n else 0.4 for n in range(41) for stage in ("sft", "dpo")
    }
    (alarm,) = summarise(from_tables(binary_tables(means, items=40))).alarms
    assert "37 more" in alarm.message
    assert len(alarm.message) < 400
