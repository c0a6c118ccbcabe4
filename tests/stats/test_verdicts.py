"""What keeps a verdict from misleading: its direction, blanks, lost seeds, cut replies and its advice."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from support.records import PROTECTION, erosion_study, from_tables, grid, rate_eval, with_replies

from forklab.report.answer import answer
from forklab.report.sections.curves import training
from forklab.stats.interval import crossed_interval, fill_blanks
from forklab.stats.records import EvalInfo
from forklab.stats.results import summarise

DIFFERENCE = {"kind": "difference", "eval": "bench", "at": "dpo"}


def row_of(records):
    return summarise(records).contrasts[0]


def difference_of(values, evals=None):
    tables = {("web", "dpo"): np.zeros_like(values), ("safety", "dpo"): values}
    return row_of(
        from_tables(tables, {"d": DIFFERENCE}, evals=evals or [EvalInfo("bench", "loss", "refusal")])
    )


@pytest.mark.parametrize(
    ("contrast", "better", "outcome"),
    [
        (PROTECTION, "higher", "better"),
        (PROTECTION, "lower", "worse"),
        (PROTECTION, None, "different"),
        (DIFFERENCE, "lower", "worse"),
        (DIFFERENCE | {"arm": "web", "against": "safety"}, "lower", "better"),
        (PROTECTION | {"kind": "erosion"}, "higher", "worse"),
        (PROTECTION | {"kind": "erosion"}, "lower", "better"),
        (PROTECTION | {"margin": 0.9}, "higher", "same"),
        (DIFFERENCE | {"at": "sft"}, "higher", "undecided"),
    ],
)
def test_the_outcome_follows_the_evals_direction(contrast, better, outcome):
    evals = [rate_eval(better={"refusal": better} if better else {})]
    results = summarise(erosion_study(contrasts={"c": contrast}, evals=evals))
    assert results.contrasts[0].outcome == outcome
    assert (f"which is {outcome}." in answer(results)[0].text) == (outcome in ("better", "worse"))


def test_with_blanks_the_estimate_is_that_of_least_squares():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(6, 1)) + 5 * rng.normal(size=(1, 25)) + rng.normal(size=(6, 25))
    values[rng.random(values.shape) < 0.2] = np.nan
    seeds, items = np.indices(values.shape).reshape(2, -1)
    design = np.hstack([np.eye(6)[seeds], np.eye(25)[items]])[:, 1:]
    fit = sm.OLS(values.ravel(), design, missing="drop").fit()
    assert difference_of(values).estimate == pytest.approx(fit.predict(design).mean())


@pytest.mark.parametrize(("seeds", "blank"), [(3, 0.3), (5, 0.08), (20, 0.3)])
@pytest.mark.parametrize(("seed_sd", "item_sd"), [(0, 0), (0.3, 0), (0, 1), (0.3, 1)])
def test_intervals_still_cover_with_blanks(seeds, blank, seed_sd, item_sd):
    rng, covered = np.random.default_rng(1), []
    for _ in range(600):
        values = (
            rng.normal(0, seed_sd, (seeds, 1)) + rng.normal(0, item_sd, 60) + rng.normal(size=(seeds, 60))
        )
        known = rng.random(values.shape) > blank
        values, known = values[:, known.any(0)], known[:, known.any(0)]
        low, high = crossed_interval(fill_blanks(values[None], known), [known.mean()]).bounds()
        covered.append(low < 0 < high)
    assert 0.92 <= np.mean(covered) <= 0.995


def test_more_seeds_never_give_less_evidence():
    rng = np.random.default_rng(0)
    values = np.where(rng.random((50, 300)) < 0.08, np.nan, rng.normal(size=(50, 300)))
    rows = [difference_of(values[:seeds]) for seeds in (5, 20, 50)]
    assert [row.items for row in rows] == [300] * 3
    widths = [row.interval.error for row in rows]
    assert widths == sorted(widths, reverse=True)


@pytest.mark.parametrize("left", [0, 3])
def test_a_verdict_without_some_seeds_is_provisional_and_about_the_survivors(left):
    values = 5 + np.random.default_rng(0).normal(size=(10, 40))
    assert not difference_of(values).provisional
    values[::5, left:] = np.nan
    row = difference_of(values)
    assert (row.verdict, row.seeds, row.provisional) == ("higher", 8, True)
    assert "surviving" in row.reason


@pytest.mark.parametrize("kind", ["custom", "task", "refusal"])
def test_cut_replies_raise_an_alarm_and_show_in_the_verdict(kind):
    records = with_replies(erosion_study(evals=[replace(rate_eval(), kind=kind)]), lambda _: "Some words.")
    assert not row_of(records).provisional
    cut = tuple(replace(reply, finished=reply.arm == "web") for reply in records.completions)
    results = summarise(replace(records, completions=cut))
    (row,), statement = results.contrasts, answer(results)[0]
    assert "cut_generation" in [alarm.kind for alarm in results.alarms]
    assert "cut 100% of the replies of safety" in statement.in_full()
    assert bool(row.withheld) == ("cut 100%" in row.reason) == (kind != "refusal")


def test_a_wide_interval_is_not_called_a_small_effect_or_printed_past_what_is_possible():
    control, other = np.repeat([[0.0], [1], [1]], 30, axis=1), np.repeat([[1.0], [0], [1]], 30, axis=1)
    other[2, 0] = 0
    results = summarise(from_tables({("web", "dpo"): control, ("safety", "dpo"): other}, {"d": DIFFERENCE}))
    (row,) = results.contrasts
    assert (row.low, row.high) == (-1, 1)
    assert "small" not in row.reason


def test_runs_that_a_sweep_shares_keep_their_arms_colour():
    arms = grid(beta=[0.1, 0.5])
    records = from_tables({(each.name, "dpo"): np.ones((1, 2)) for each in arms}, {}, arms=arms)
    # The sweep acts on DPO alone, so each family has one window.
    runs = [
        replace(run, key=run.arm.partition("[")[0]) for run in records.design.runs if run.stage == "window"
    ]
    records = replace(records, design=replace(records.design, runs=tuple(runs)))
    (chart,) = training(records, summarise(records)).blocks[0].charts
    assert [line.label for line in chart.data.lines] == ["web", "safety"]
    assert len({line.look.colour for line in chart.data.lines}) == 2
