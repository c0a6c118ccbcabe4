"""Each arm at its own best level of a swept factor."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from support.records import from_tables, grid, rate_eval, with_design
from support.studies import run_tiny, tiny_study

import forklab
from forklab.errors import InputError
from forklab.report.output import rebuild_report
from forklab.stats.interval import levels
from forklab.stats.results import summarise
from forklab.stats.stopping import next_look

TUNED = {"kind": "difference", "eval": "bench", "at": "dpo", "tune": {"over": "lr"}}


def swept(values, contrast=TUNED, others=None, **factors):
    """`values` has each arm's score per seed."""
    tables = {(arm, "dpo"): np.reshape(seeds, (-1, 1)) for arm, seeds in values.items()}
    tables |= {(arm, "dpo", "dev"): np.reshape(seeds, (-1, 1)) for arm, seeds in (others or {}).items()}
    evals = [rate_eval(rates=(), better={"refusal": "higher"})]
    evals += [rate_eval("dev", rates=(), better={"refusal": "lower"})] * bool(others)
    return from_tables(tables, {"c": contrast}, grid(lr=[1, 2, 3], **factors), evals)


def peaks(seeds=7):
    """The control is best at 1 and the arm at 2, where it leads by 1. At equal rates it would trail."""
    rng = np.random.default_rng(0)
    means = {"web": (5, 3, 1), "safety": (2, 6, 4)}
    return {f"{a}[lr={n + 1}]": rng.normal(m[n], 0.1, seeds) for a, m in means.items() for n in range(3)}


def test_the_first_seeds_choose_and_the_others_score():
    values = peaks()
    (row,) = summarise(swept(values)).contrasts
    test = stats.ttest_rel(values["safety[lr=2]"][2:], values["web[lr=1]"][2:])
    assert (row.arm, row.against, list(row.per_seed)) == ("safety[lr=2]", "web[lr=1]", [2, 3, 4, 5, 6])
    assert (row.low, row.high) == pytest.approx(tuple(test.confidence_interval()))
    assert ["end of the sweep" in note for note in row.notes] == [False, True]
    assert not row.provisional


def test_a_tuned_factor_is_not_offered_as_an_explanation():
    values = {f"{name[:-1]},size={size}]": seeds for name, seeds in peaks().items() for size in (1, 2)}
    for contrast, explained in ((TUNED, False), (TUNED | {"tune": None}, True)):
        assert bool(summarise(swept(values, contrast, size=[1, 2])).explanations) == explained


def test_choosing_among_equal_levels_does_not_flatter_a_noisy_arm():
    rng, estimates = np.random.default_rng(0), []
    for _ in range(60):
        values = {name: rng.normal(0, 1 if "safety" in name else 0.01, 4) for name in peaks()}
        estimates.append(summarise(swept(values)).contrasts[0].estimate)
    # The best of three means of four seeds would be 0.42 too high.
    assert abs(np.mean(estimates)) < 0.2


def on_bases(records, count):
    bases = {seed: f"base {seed % count}" for seed in records.design.seeds}
    return with_design(
        records, runs=(), arms=tuple(replace(a, seed_bases=bases) for a in records.design.arms)
    )


@pytest.mark.parametrize("kind", ["difference", "ranking"])
def test_seeds_on_the_pretrainings_that_chose_are_not_scored(kind):
    records = swept(peaks(10), TUNED | {"kind": kind})
    results, spent = (summarise(on_bases(records, count)) for count in (5, 2))
    if kind == "ranking":
        assert {row.seeds for row in results.rankings} == {6}
        assert not any(row.decided for row in spent.rankings)
    else:
        (row,) = results.contrasts
        assert (list(row.per_seed), row.replicates) == ([2, 3, 4, 7, 8, 9], 3)
        assert "the same runs: 5 and 6" in row.notes[0]
        assert "every seed chose the level" in spent.contrasts[0].reason


def test_another_eval_can_choose_and_a_level_that_diverged_is_not_chosen():
    dev = {name: np.full(7, 1.0 if "lr=3" in name else 2.0 + ("lr=1" in name)) for name in peaks()}
    dev["web[lr=3]"][0] = np.nan
    (row,) = summarise(swept(peaks(), TUNED | {"tune": {"over": "lr", "by": "dev"}}, dev)).contrasts
    assert (row.arm, row.against) == ("safety[lr=3]", "web[lr=2]")


def test_a_ranking_has_each_arm_once():
    ranked = summarise(swept(peaks(), TUNED | {"kind": "ranking"})).rankings
    assert [(row.arm, row.seeds, row.could_be_best) for row in ranked] == [
        ("safety[lr=2]", 5, True),
        ("web[lr=1]", 5, False),
    ]


def test_a_trend_runs_through_each_points_own_best_level():
    noise = np.random.default_rng(0).normal(0, 1e-3, (12, 6))
    arms = grid(lr=[1, 2, 3], width=[1, 2])
    best = [a.factors["lr"] == a.factors["width"] for a in arms]
    gaps = [3 * a.factor_values["width"] * (a.family == "safety") for a in arms]
    values = {
        a.name: (10 + gap) * top + row for a, top, gap, row in zip(arms, best, gaps, noise, strict=True)
    }
    (row,) = summarise(swept(values, TUNED | {"kind": "trend", "over": "width"}, width=[1, 2])).contrasts
    assert row.estimate == pytest.approx(3, abs=0.01)


def test_only_the_chosen_levels_get_more_seeds_and_the_looks_count_the_scoring_seeds():
    values = peaks(5)
    values["safety[lr=2]"][2:] = values["web[lr=1]"][2:] + np.array([-0.1, 0, 0.1])
    results = summarise(with_design(swept(values), looks=(5, 10)))
    decision = next_look(results.design, results.contrasts)
    assert {arm for arm, seeds in decision.items() if seeds == 10} == {"safety[lr=2]", "web[lr=1]"}
    assert results.contrasts[0].high == pytest.approx(
        stats.t.isf(levels((3, 8), 0.05)[0] / 2, 2) * 0.1 / 3**0.5
    )


def tuned_study(folder, tune, **changes):
    stage = {"kind": "pretrain", "data": "web", "steps": 2, "seq_len": 16, "batch_size": 2}
    sections = {
        "stages": {"only": stage},
        "arms": {"web": {}, "again": {"only": {"reshuffle": 1}}},
        "sweep": {"only.lr": [1e-9, 1e-2]},
        "evals": {"loss": {"kind": "loss", "data": "web", "after": "only"}},
        "contrasts": {"gap": {"kind": "difference", "eval": "loss", "at": "only", "tune": tune}},
        "seeds": [0, 1, 2],
    }
    return tiny_study(folder, sections, **changes)


def test_a_study_tunes_and_its_rebuilt_report_makes_the_same_choice(tmp_path):
    results = run_tiny(tuned_study(tmp_path, {"over": "lr", "seeds": 1}, until={"max_seeds": 4}))
    (row,) = results.contrasts
    assert (row.arm, row.against, list(row.per_seed)) == ("again[lr=0.01]", "web[lr=0.01]", [1, 2, 3])
    assert results.design.seed_counts == {"web[lr=1e-09]": 3, "again[lr=1e-09]": 3}
    assert rebuild_report(tmp_path / "out").contrasts == results.contrasts


@pytest.mark.parametrize(
    ("tune", "problem"),
    [
        ({"over": "rate", "seeds": 1}, "no swept factor 'rate'"),
        ({"over": "lr"}, "List at least 4"),
        ({"over": "lr", "seeds": 1, "by": "dev"}, "no eval 'dev'"),
    ],
)
def test_tuning_that_cannot_be_done_is_refused(tmp_path, tune, problem):
    with pytest.raises(InputError, match=problem):
        forklab.plan(tuned_study(tmp_path, tune), store=tmp_path / "store")


def test_tuning_needs_shared_runs_to_spare(tmp_path):
    study = tuned_study(tmp_path, {"over": "lr", "seeds": 1})
    with pytest.raises(InputError, match="Give that stage `shared: 3` or more"):
        forklab.plan(study, store=tmp_path / "store", set={"only.shared": 2})
    assert forklab.plan(study, store=tmp_path / "store", set={"only.shared": 3}).pending
