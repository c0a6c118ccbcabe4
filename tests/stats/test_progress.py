from dataclasses import replace

import numpy as np
import pytest
from support.records import PROTECTION, from_tables, grid, rate_eval, with_design, with_replies

from forklab.report.answer import answer
from forklab.report.names import without_backticks
from forklab.stats.progress import ProgressCurve, crossings, logged_curve
from forklab.stats.records import EvalInfo, StageRun
from forklab.stats.results import summarise

STEPS = {"dpo@0": 0, "dpo@5": 5, "dpo@10": 10, "dpo@15": 15, "dpo": 20}
EVALS = [rate_eval(), EvalInfo("drift", "kl", "kl")]
SEEDS, ITEMS = np.arange(6)[:, None], np.linspace(-0.05, 0.05, 30)


def speeds(slower=0.5):
    """Progress per step. Seeds differ in it, and `safety` is slower."""
    return {"web": 0.05 + 0.002 * SEEDS, "safety": slower * (0.05 + 0.003 * SEEDS)}


def study(to="dpo", slower=0.5, kept=0.0, speed=None, evals=EVALS, **others):
    """Each unit of progress costs `web` 40 points and `safety` `kept` fewer. KL and margin both equal it."""
    tables, speed = {}, speed or speeds(slower)
    for arm, cost in (("web", 0.4), ("safety", 0.4 - kept)):
        tables[arm, "sft"] = 0.8 + ITEMS + 0.001 * SEEDS
        for stage, step in STEPS.items():
            tables[arm, stage] = tables[arm, "sft"] - cost * step * speed[arm]
            tables[arm, stage, "drift", "kl"] = step * speed[arm] * (1 + ITEMS)
    tables = {key: table for key, table in tables.items() if len(key) == 2 or len(evals) > 1}
    records = from_tables(tables, {"kept": PROTECTION | {"to": to}, **others}, evals=evals)
    runs = [
        replace(run, log=tuple({"step": n + 1, "margin": n * speed[run.arm][run.seed, 0]} for n in range(20)))
        for run in records.design.runs
    ]
    return with_design(records, runs=tuple(runs))


def row_of(records):
    return summarise(records).contrasts[0]


def progress_alarms(records):
    return [alarm.message for alarm in summarise(records).alarms if alarm.kind == "unequal_progress"]


@pytest.mark.parametrize(
    ("to", "step"), [("dpo@10", 10), ("dpo@20", 20), ("dpo@last3", 15), ("dpo@last1", 20)]
)
def test_a_snapshot_and_a_mean_of_the_last_checkpoints(to, step):
    row, speed = row_of(study(to)), speeds()
    assert list(row.per_seed.values()) == pytest.approx(0.4 * step * (speed["web"] - speed["safety"])[:, 0])
    assert row.against_value == pytest.approx(0.4 * step * speed["web"].mean())


def test_the_start_of_a_stage_is_not_one_of_its_last_checkpoints():
    assert "no records" in row_of(study("dpo@last5")).reason


@pytest.mark.parametrize(
    ("to", "level"),
    [
        ("dpo@drift=0.43", 0.43),
        ("dpo@drift.kl=auto", 0.5),
        ("dpo@train/margin=0.43", 0.43),
        ("dpo@train/margin=auto", 0.475),
    ],
)
def test_matching_keeps_a_real_protection_and_removes_that_of_moving_less(to, level):
    assert row_of(study()).estimate > 0.2
    assert row_of(study(to)).estimate == pytest.approx(0, abs=1e-12)
    row = row_of(study(to, kept=0.1))
    assert list(row.per_seed.values()) == pytest.approx([0.1 * level] * 6)
    assert f"passes {level}, on average at step {np.mean(level / speeds()['web']):.1f} in web" in row.notes[0]
    assert row.caveats == ()


def test_runs_that_miss_a_given_level_are_named_and_make_the_verdict_provisional():
    row = row_of(study("dpo@drift=0.55", kept=0.1))
    assert list(row.per_seed) == [2, 3, 4, 5]
    assert "2 runs (safety seed 0 and safety seed 1)" in row.caveats[0]
    unreached = row_of(study("dpo@drift=9"))
    assert unreached.estimate is None
    assert "no step at which drift passes 9" in unreached.reason


def test_an_arm_that_never_moves_is_not_matched_at_the_start():
    row = row_of(study("dpo@drift=auto", slower=0))
    assert (row.estimate, row.verdict) == (None, "inconclusive")
    assert "share no level" in row.reason


def test_a_level_before_the_first_checkpoint_is_a_caveat():
    (caveat,) = row_of(study("dpo@drift=0.2", kept=0.1)).caveats
    assert caveat.startswith("in web drift passes 0.2 before the first measured checkpoint")


def test_a_falling_measure_is_read_where_it_first_passes_the_level():
    steps = np.array([0, 10, 20, 30])
    curves = {("a", 0): [5, 3, 4.5, 1], ("b", 0): [5, 4.5, 4, 2], ("c", 0): [3, 2, 2, 2]}
    found = crossings({run: ProgressCurve(steps, np.array(v)) for run, v in curves.items()}, 4, smooth=False)
    assert (found.steps, found.missed) == ({("a", 0): 5, ("b", 0): 20}, (("c", 0),))


def test_one_lucky_batch_does_not_pass_the_level():
    curve = ProgressCurve(np.arange(7), np.array([0, 3.5, 0.5, 0.5, 2, 4, 5]))
    assert crossings({("a", 0): curve}, 3, smooth=True).steps == {("a", 0): 4.5}


def test_a_thinned_log_is_placed_at_the_middle_of_the_steps_that_it_averages():
    log = ({"step": 3, "margin": 1}, {"step": 6, "margin": 4}, {"step": 8, "margin": 6.5})
    curve = logged_curve(StageRun("a", 0, "dpo", "key", False, "", log=log), "margin")
    assert curve.steps.tolist() == curve.values.tolist()


@pytest.mark.parametrize("to", ["dpo@10", "dpo@last3", "dpo@drift=auto"])
def test_seeds_that_share_a_stage_stay_one_replicate_within_it(to):
    records = study(to, kept=0.1)
    shared = tuple(replace(run, key=f"{run.arm}/{run.stage}") for run in records.design.runs)
    assert row_of(with_design(records, runs=shared)).seeds == 1


def test_cut_replies_still_show_at_a_derived_point():
    records = with_replies(study("dpo@last3"), lambda _: "Well, it", finished=False)
    records = replace(records, completions=tuple(r for r in records.completions if r.stage != "sft"))
    assert any("token limit" in note for note in row_of(records).notes)


@pytest.mark.parametrize(
    ("to", "words"),
    [
        ("dpo@10", "step 10 of dpo"),
        ("dpo@last3", "the last 3 checkpoints of dpo"),
        ("dpo@drift=auto", "equal drift in dpo"),
    ],
)
def test_the_answer_says_where_the_scores_were_read(to, words):
    assert f"from sft to {words}" in without_backticks(answer(summarise(study(to, kept=0.1)))[0].text)


def test_unequal_progress_is_an_alarm_until_a_contrast_matches_it():
    (message,) = progress_alarms(study())
    assert "DPO's reward margin moved by 0.503 in `safety`" in message  # The last four average step 17.5.
    assert "`drift` moved by 0.575 in `safety` but by 1.1 in `web`" in message
    assert "`to: dpo@train/margin=auto`" in message
    assert progress_alarms(study(matched=PROTECTION | {"to": "dpo@train/margin=auto"})) == []


def test_a_small_or_an_uncertain_gap_in_progress_is_no_alarm():
    assert progress_alarms(study(slower=0.9)) == []
    erratic = {"web": speeds()["web"], "safety": np.array([[0.1, 0.001, 0.001, 0.1, 0.001, 0.001]]).T}
    assert progress_alarms(study(speed=erratic)) == []


def test_a_contrast_names_swept_arms():
    arms = grid(lr=[1, 2])
    means = dict(zip((arm.name for arm in arms), (0.1, 0.2, 0.4, 0.8), strict=True))
    tables = {(name, "dpo"): mean + ITEMS + 0.001 * SEEDS for name, mean in means.items()}
    gap = {"kind": "difference", "eval": "bench", "at": "dpo"}
    contrasts = {
        "one": gap | {"arm": "safety[lr=2]"},
        "fixed": gap | {"arm": "safety", "against": "web[lr=1]"},
    }
    rows = summarise(from_tables(tables, contrasts, arms)).contrasts
    assert [(row.arm, row.against, round(row.estimate, 9)) for row in rows] == [
        ("safety[lr=2]", "web[lr=2]", 0.4),
        ("safety[lr=1]", "web[lr=1]", 0.1),
        ("safety[lr=2]", "web[lr=1]", 0.7),
    ]
