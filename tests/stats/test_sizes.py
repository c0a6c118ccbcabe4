"""One answer across a grid, and tables with sizes."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.records import from_tables, grid, with_design, with_training

import forklab
from forklab.errors import InputError
from forklab.report.answer import answer
from forklab.report.layout import lay_out
from forklab.report.names import names_of
from forklab.report.sections.sizes import across_sizes
from forklab.stats.records import EvalInfo
from forklab.stats.results import summarise

LOSS = EvalInfo("bench", "loss", "loss", better={"loss": "lower"})
DIFFERENCE = {"gain": {"kind": "difference", "eval": "bench", "at": "window"}}
WIDTHS, BUDGETS = [16, 32], [1000, 10_000, 100_000]


def swept(leads_PS, contrasts=DIFFERENCE):
    """The control's loss falls by 1 for each tenfold of tokens, and the arm's is lower by these leads."""
    arms = [replace(a, parameters=a.factor_values["width"] ** 2) for a in grid(width=WIDTHS, tokens=BUDGETS)]
    tables = {}
    for control, arm, leads in zip(arms[::2], arms[1::2], leads_PS, strict=True):
        loss = 9 - np.log10(arm.factor_values["tokens"]) + np.arange(len(leads)) / 70
        tables[control.name, "window", "bench", "loss"] = loss[:, None]
        tables[arm.name, "window", "bench", "loss"] = (loss - leads)[:, None]
    records = from_tables(tables, contrasts, arms, [LOSS])
    for arm in arms:
        records = with_training(records, arm.name, "window", tokens=arm.factor_values["tokens"])
        records = with_training(records, arm.name, "sft", earlier_tokens=None)
    return records


def noise(sd, seeds=3):
    return np.random.default_rng(0).normal(0, sd, (6, seeds))


def test_the_pooled_effect_takes_each_seed_as_one_replicate():
    leads = 0.1 + noise(0.2, seeds=5)
    (effect,) = summarise(swept(leads)).grids
    expected = stats.ttest_1samp(-leads.mean(axis=0), 0)
    assert (effect.pooled.p, effect.pooled.low) == pytest.approx(
        (expected.pvalue, expected.confidence_interval().low)
    )
    assert (effect.runs, effect.agreeing) == (30, (leads > 0).sum())


def test_an_arm_that_wins_every_run_gets_a_verdict_that_comes_first():
    leads = np.abs(noise(0.1)) + 0.001 + np.array([0, 0, 0.07])
    assert stats.ttest_1samp(leads.mean(axis=0), 0).pvalue > 0.05
    results = summarise(swept(leads))
    first = answer(results)[0]
    assert (first.verdict, first.outcome) == ("lower", "better")
    assert "6 sizes" in first.text and "this sign at every size" in first.text


def test_a_long_label_of_a_trend_stays_in_its_row():
    records = swept(1 + noise(0.1))
    results = summarise(records)
    (table,) = (b for b in across_sizes(records, results).blocks if getattr(b, "name", "") == "across_sizes")
    at = table.columns.index("size")
    rows = [[*row[:at], row[at] + " of tokens" * 9, *row[at + 1 :]] for row in table.rows]
    layout = lay_out(replace(table, rows=rows), names_of(results.design))
    assert "size" in [column.heading for column in layout.columns] and not layout.notes


def test_a_large_effect_keeps_the_interval_over_seeds():
    leads = 1 + noise(0.1)
    expected = stats.ttest_1samp(-leads.mean(axis=0), 0).confidence_interval()
    pooled = summarise(swept(leads)).grids[0].pooled
    assert (pooled.low, pooled.high) == pytest.approx(tuple(expected))


def test_wins_that_follow_the_seed_or_share_a_run_count_once_for_each_seed():
    (effect,) = summarise(swept(np.array([0.02, 0.1, 0.3]) + noise(0.001))).grids
    assert effect.agreeing == 18 and effect.pooled.verdict == "inconclusive"

    records = swept(np.abs(noise(0.1)) + 0.001 + np.array([0, 0, 0.07]))
    runs = tuple(replace(run, key=run.key.replace("width=32", "width=16")) for run in records.design.runs)
    assert summarise(with_design(records, runs=runs)).grids[0].pooled.verdict == "inconclusive"


def test_trends_are_per_tenfold_and_a_reversal_is_named():
    leads = np.array([[0.5], [0.2], [-0.1]] * 2) + noise(0.001)
    results = summarise(swept(leads))
    trends = {row.per: row.estimate for row in results.grids[0].trends}
    expected = {"per tenfold parameters": 0, "per tenfold tokens in window": 0.3}
    assert trends == pytest.approx(expected, abs=0.003)
    assert "clearly the opposite at width 16, tokens 100000" in answer(results)[0].text


def test_a_gain_is_a_multiple_of_tokens_only_within_the_controls_curve():
    (effect,) = summarise(swept(np.log10(2) + noise(0.0001))).grids
    assert [each.times for each in effect.multiples] == pytest.approx([2] * 4, rel=0.01)
    assert not any(each.point.endswith("100000") for each in effect.multiples)


def test_a_fault_at_one_point_withholds_all_that_is_pooled():
    records = swept(0.3 + noise(0.01))
    names = [arm.name for arm in records.design.arms]
    unlike = replace(LOSS, unlike_prompts=((names[0],), tuple(names[1:])), unlike_in=("the prompt",))
    results = summarise(with_design(records, evals=(unlike,)))
    (effect,) = results.grids
    assert all(row.withheld and row.low is None for row in (effect.pooled, *effect.trends))
    assert effect.multiples == () and answer(results)[0].verdict == "withheld"


def test_a_pretraining_that_each_size_shares_among_its_arms_is_no_fault():
    records = swept(0.3 + noise(0.01), {"gain": {"kind": "ranking", "eval": "bench", "at": "sft"}})
    runs = tuple(
        replace(run, key=run.arm.partition("[")[2]) if run.stage == "window" else run
        for run in records.design.runs
    )
    records = replace(with_design(records, runs=runs), items=records.items.assign(stage="sft"))
    assert summarise(records).grids[0].pooled.verdict == "lower"


def test_a_sweep_over_no_size_has_no_pooled_effect():
    arms = grid(lr=[0.1, 0.01])
    tables = {(arm.name, "window", "bench", "loss"): noise(1)[at, :, None] for at, arm in enumerate(arms)}
    assert summarise(from_tables(tables, DIFFERENCE, arms, [LOSS])).grids == ()


def test_a_sweep_over_architectures_is_no_sweep_over_sizes():
    records = swept(1 + noise(0.01))
    assert summarise(records).grids[0].trends[0].per == "per tenfold parameters"
    arms = tuple(replace(arm, architecture=arm.factors["width"]) for arm in records.design.arms)
    (effect,) = summarise(replace(records, design=replace(records.design, arms=arms))).grids
    assert [trend.per for trend in effect.trends] == ["per tenfold tokens in window"]


MEANS = {
    "1.4B": {"a": 0.5, "b": 0.7, "c": 0.6, "d": 0.4},
    "20M": {"a": 0.4, "b": 0.3, "c": 0.2, "d": 0.1},
    "150M": {"a": 0.45, "b": 0.5, "c": 0.4, "d": 0.3},
}


def table():
    rng = np.random.default_rng(0)
    rows = [
        (arm, size, seed, 1000 * len(size), mean + rng.normal(0, 0.003))
        for size, means in MEANS.items()
        for arm, mean in means.items()
        for seed in ("default", f"{size} aux 2", f"{size} aux 3")
    ]
    return pd.DataFrame(rows, columns=["Recipe", "Params", "seed", "tokens", "accuracy"])


def test_a_table_with_sizes_gives_places_agreement_and_promotion(tmp_path):
    table().to_csv(tmp_path / "runs.csv", index=False)
    forklab.analyze(tmp_path / "runs.csv", size="Params", out=tmp_path / "out")
    written = (tmp_path / "out/results.json").read_text()
    results = json.loads(written)
    assert list(results["sizes"]["leaders"].items()) == [("20M", "a"), ("150M", "b"), ("1.4B", "b")]
    agreement = [(each["size"], each["against"], each["pairs"]) for each in results["sizes"]["agreement"]]
    assert agreement == [("20M", "1.4B", 4 / 6), ("150M", "1.4B", 5 / 6)]
    assert results["sizes"]["promote"] == ["b", "c"]
    assert [row["arm"] for row in results["rankings"] if row["could_be_best"]] == ["b"]
    (warning,) = (alarm["message"] for alarm in results["alarms"] if alarm["kind"] == "leader_changes")
    assert "a led at size 20M, but at size 1.4B it is in place 3 of 4" in warning

    forklab.rebuild_report(tmp_path / "out")
    assert (tmp_path / "out/results.json").read_text() == written
    assert (
        forklab.analyze(tmp_path / "out/items.csv", size="size").sizes.leaders == results["sizes"]["leaders"]
    )
    with pytest.raises(InputError, match=r"one arm at several sizes. Give --size size"):
        forklab.analyze(tmp_path / "out/items.csv", rank=True)


def test_a_tables_sizes_are_pooled_with_all_their_runs_unless_arms_were_dropped():
    frame = table()
    effects = {e.pooled.arm: e for e in forklab.analyze(frame, size="params", control="a").grids}
    means = frame.groupby("Recipe")["accuracy"].mean()
    assert (effects["d"].pooled.estimate, effects["d"].runs) == (pytest.approx(means["d"] - means["a"]), 9)
    slope = np.polyfit(np.log10([2e7, 1.5e8, 1.4e9]), [-0.1, 0.05, 0.2], 1)[0]
    assert effects["b"].trends[0].estimate == pytest.approx(slope, abs=0.005)

    dropped = forklab.analyze(
        frame[(frame["Recipe"] != "d") | (frame["Params"] == "20M")], size="params", control="a"
    )
    assert dropped.grids == () and "luck that promoted" in answer(dropped)[0].in_full()


def test_sizes_are_ordered_as_numbers_however_they_are_spelled():
    spellings = {"20M": "2e7", "150M": "150,000,000", "1.4B": "1.4 b"}
    found = forklab.analyze(
        table().replace({"Params": spellings}), size="params", lower_is_better=["accuracy"]
    )
    assert list(found.sizes.leaders) == list(spellings.values()) and found.sizes.promote == ("d", "a")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"Params": {"20M": "small"}}, {}, r"row 12\): .small. is no size"),
        ({"Params": {"20M": ""}}, {}, "'params' is empty"),
        ({"Params": {"20M": "20"}}, {}, "both 20 and 1.4B"),
        ({"seed": {"default": "mean"}}, {}, "seems to be no single run"),
        ({"seed": {"default": "0"}}, {}, "not a whole number"),
        ({}, {"size": "parms"}, "params"),
        ({}, {"size": "seed"}, "meaning of its own"),
    ],
)
def test_a_bad_table_of_sizes_is_refused(changes, options, message):
    with pytest.raises(InputError, match=message):
        forklab.analyze(table().replace(changes), **{"size": "params"} | options)
