"""Intervals that hold at all planned looks, and the rule that stops a study."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats.power import TTestPower
from support.records import from_tables, rate_eval, with_design

import forklab
from forklab.stats.advice import OpenQuestion, cost_per_seed, step_for
from forklab.stats.interval import Look, crossed_interval, levels
from forklab.stats.records import Stopping
from forklab.stats.results import summarise
from forklab.stats.stopping import next_look

LOOKS = (5, 10, 20, 40, 80)


def test_equally_spaced_looks_give_the_published_boundaries():
    boundaries = stats.norm.isf(np.array(levels((1, 2, 3, 4, 5), 0.05)) / 2)
    assert boundaries == pytest.approx([2.438, 2.427, 2.410, 2.397, 2.386], abs=1e-3)


@pytest.mark.parametrize(("looks", "alpha"), [(LOOKS, 0.05), ((3, 4, 30), 0.1), ((2, 4, 8, 9), 0.01)])
def test_random_walks_cross_as_often_as_the_spending_function_says(looks, alpha):
    steps = np.random.default_rng(0).normal(size=(400_000, len(looks))) * np.sqrt(np.diff((0, *looks)))
    p = 2 * stats.norm.sf(np.abs(steps.cumsum(axis=1)) / np.sqrt(looks))
    crossed = np.maximum.accumulate(p < levels(looks, alpha), axis=1).mean(axis=0)
    spent = alpha * np.log(1 + (np.e - 1) * np.array(looks) / looks[-1])
    assert crossed == pytest.approx(spent, abs=4 * np.sqrt(alpha / len(steps)))


@pytest.mark.parametrize("number", range(5))
@pytest.mark.parametrize("alpha", [1e-9, 0.003, 0.05 / 3, 0.05, 0.3])
def test_a_repeated_p_is_the_error_rate_at_which_the_look_would_reject(number, alpha):
    look = Look(LOOKS, number)
    assert look.repeated_p(look.level(alpha)) == pytest.approx(alpha, rel=0.05 if alpha < 1e-8 else 0.01)


def look(differences, margin=None, looks=LOOKS):
    """Each arm's seeds × items table of differences from a control that has as many seeds as any."""
    seeds, items = max(table.shape for table in differences.values())
    tables = {("web", "dpo"): np.zeros((seeds, items))} | {(a, "dpo"): t for a, t in differences.items()}
    contrasts = {"question": {"kind": "difference", "eval": "bench", "at": "dpo", "margin": margin}}
    counts = {arm: len(table) for arm, table in differences.items() if len(table) < seeds}
    results = summarise(with_design(from_tables(tables, contrasts), looks=looks, seed_counts=counts))
    return results, looks and next_look(results.design, results.contrasts)


def seeds_around(mean, seeds):
    """They have no skew."""
    noise = stats.norm.ppf((np.arange(seeds)[:, None] + 0.5) / seeds)
    return mean + 0.1 * (noise - noise.mean()) / noise.std(ddof=1)


def test_an_interval_is_the_t_interval_at_its_looks_level():
    table = seeds_around(0.08, 10)
    results, decision = look({"safety": table})
    (row,), test = results.contrasts, stats.ttest_1samp(table[:, 0], 0)
    assert (row.low, row.high) == pytest.approx(tuple(test.confidence_interval(1 - levels(LOOKS, 0.05)[1])))
    assert row.p == pytest.approx(test.pvalue) and row.p < 0.05 < row.p_adjusted
    assert (row.verdict, decision) == ("inconclusive", {"web": 20, "safety": 20})


def test_equivalence_allows_for_the_looks_too():
    table = seeds_around(0, 10)
    assert look({"safety": table}, margin=0.07, looks=(10,))[1] == Stopping("decided", 10)
    assert look({"safety": table}, margin=0.07)[1] == {"web": 20, "safety": 20}
    assert look({"safety": table}, margin=0.11)[1] == Stopping("decided", 10)


def test_a_settled_arm_gets_no_more_seeds_and_has_lost_none():
    results, decision = look({"clear": seeds_around(0.5, 5), "unclear": seeds_around(0, 10)})
    assert decision == {"web": 20, "clear": 5, "unclear": 20}
    clear = results.contrasts[0]
    assert (clear.verdict, clear.provisional, clear.notes, clear.interval.look.number) == (
        "higher",
        False,
        (),
        0,
    )
    assert "missing_cells" not in {alarm.kind for alarm in results.alarms}
    runs = [run for run in results.design.runs if run.seed not in results.design.unplanned_seeds(run.arm)]
    assert cost_per_seed(replace(results.design, runs=runs))[0] == 3 * 3 * 10  # Arms, stages and seconds.


def test_a_verdict_from_too_few_seeds_gets_the_seeds_that_make_it_firm():
    results, decision = look({"safety": seeds_around(5, 3)}, looks=(3, 6))
    (row,) = results.contrasts
    assert (row.verdict, row.provisional, decision) == ("higher", True, {"web": 6, "safety": 6})
    assert look({"safety": seeds_around(5, 6)}, looks=(3, 6, 12))[1] == Stopping("decided", 6)
    # No planned look has enough seeds, so more of them would be wasted.
    assert look({"safety": seeds_around(5, 3)}, looks=(3, 4))[1] == Stopping("decided", 3)


def test_the_last_look_ends_the_study():
    assert look({"safety": seeds_around(0, 80)})[1] == Stopping("max_seeds", 80)


def test_it_stops_when_the_items_are_the_limit():
    rng = np.random.default_rng(0)
    items = np.linspace(-0.5, 0.5, 12) + rng.normal(0, 0.01, (5, 12))
    assert look({"safety": items})[1] == Stopping("items", 5)
    assert look({"safety": items + 3 * seeds_around(0, 5)})[1] == {"web": 10, "safety": 10}
    # The wider level of a later look will decide this one, although its standard error will not shrink.
    results, decision = look({"safety": items + 0.29})
    assert (results.contrasts[0].verdict, decision) == ("inconclusive", {"web": 10, "safety": 10})


def test_a_last_look_that_adds_few_seeds_is_no_reason_to_blame_the_items():
    assert look({"safety": seeds_around(0, 40)}, looks=(20, 40, 50))[1] == {"web": 50, "safety": 50}


def test_a_question_that_cannot_be_measured_gives_no_reason():
    assert look({"safety": np.full((5, 1), np.nan)})[1] is None


def test_a_ranking_gives_seeds_to_the_arms_that_could_be_best():
    def ranked(looks):
        tables = {"web": np.zeros((10, 1)), "near": seeds_around(0.09, 10), "far": seeds_around(-0.5, 5)}
        contrasts = {"best": {"kind": "ranking", "eval": "bench", "at": "dpo"}}
        records = from_tables({(arm, "dpo"): table for arm, table in tables.items()}, contrasts)
        results = summarise(with_design(records, looks=looks, seed_counts={"far": 5}))
        assert not any(row.caveats for row in results.rankings)
        return next_look(results.design, results.contrasts, results.rankings)

    assert ranked(LOOKS) == {"web": 20, "near": 20, "far": 5}
    assert ranked((5, 10)) == Stopping("decided", 10)


def test_analyze_takes_a_table_as_one_of_the_planned_looks(tmp_path):
    differences = seeds_around(0.08, 10)[:, 0]
    rows = [f"a,{seed},0\nb,{seed},{value}\n" for seed, value in enumerate(differences)]
    (tmp_path / "scores.csv").write_text("arm,seed,score\n" + "".join(rows))
    (row,) = forklab.analyze(tmp_path / "scores.csv", control="a", looks=LOOKS).contrasts
    expected = stats.ttest_1samp(differences, 0).confidence_interval(1 - levels(LOOKS, 0.05)[1])
    assert (row.low, row.high) == pytest.approx(tuple(expected))
    early = "".join(f"c,{seed},{seed}\n" for seed in (0, 1, 3, 4))
    (tmp_path / "three.csv").write_text((tmp_path / "scores.csv").read_text() + early)
    settled = forklab.analyze(tmp_path / "three.csv", control="a", looks=LOOKS).contrasts[1]
    assert settled.interval.look.number == 0 and "1 seed that failed" in settled.caveats[0]
    with pytest.raises(forklab.InputError, match="10 seeds in an arm, which is none of the looks"):
        forklab.analyze(tmp_path / "scores.csv", control="a", looks=(5, 20))


def test_skew_extends_only_the_side_of_the_long_tail():
    seeds = np.random.default_rng(0).exponential(size=20)
    interval = crossed_interval([seeds[:, None]]).allowing_for_skew()
    plain, t = stats.ttest_1samp(seeds, 0).confidence_interval(), stats.t.isf(0.025, 19)
    extra = 2 * stats.skew(seeds, bias=False) * (2 * t**2 + 1) / (6 * 20**0.5) * stats.sem(seeds)
    assert interval.bounds() == pytest.approx((plain.low, plain.high + extra))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("shift", [-1.6, -0.4])
def test_the_p_of_skewed_seeds_is_the_level_at_which_the_interval_reaches_zero(sign, shift):
    seeds = sign * (np.random.default_rng(1).exponential(size=(12, 1)).clip(0, 3) + shift)
    interval = crossed_interval([seeds]).allowing_for_skew()
    assert min(map(abs, interval.bounds(1 - interval.p))) == pytest.approx(0, abs=1e-8)


def test_allowing_for_skew_removes_much_of_the_excess_of_false_findings():
    found = np.zeros(2)
    for seeds in np.random.default_rng(0).exponential(size=(1000, 80, 1)) - 1:
        plain = [crossed_interval([seeds[:count]]) for count in LOOKS]
        ps = np.array([(each.p, each.allowing_for_skew().p) for each in plain])
        found += (levels(LOOKS, 0.05) > ps.T).any(axis=1) / 1000
    assert found[0] > 0.1 and found[1] < 0.6 * found[0]


def test_an_open_question_names_the_seeds_that_would_decide_it_and_their_cost():
    table = seeds_around(0.04, 10)
    (row,) = look({"safety": table}, looks=())[0].contrasts
    needed = int(np.ceil(TTestPower().solve_power(0.4, alpha=0.025, power=0.8) / 5) * 5)
    # Two arms of three stages, at ten seconds each, take a minute per seed.
    assert f"{needed - 10} more seeds of `safety` and `web` ({needed - 10}.0 min of" in row.next_step
    assert f"max_seeds: {needed}" in row.next_step
    assert "fresh study" in look({"safety": table}, looks=(5, 10))[0].contrasts[0].next_step
    assert "`margin`" in look({"safety": seeds_around(0, 10)})[0].contrasts[0].next_step
    assert not look({"safety": seeds_around(1, 10)})[0].contrasts[0].next_step


@pytest.mark.parametrize("kind", ["refusal", "likelihood", "loss", "imported"])
def test_a_likelihood_eval_is_advised_only_where_it_can_stand_in(kind):
    design = look({"safety": seeds_around(0, 10)})[0].design
    design = replace(design, evals=tuple(replace(info, kind=kind) for info in design.evals))
    at_margin = crossed_interval([seeds_around(0.001, 10)])
    question = OpenQuestion("gap", "", "bench", ("safety", "web"), True, 10, (at_margin,), 0.001, 0.05)
    advice = step_for(design, question).text
    assert "Seeds alone will not do" in advice and ("`likelihood`" in advice) == (kind == "refusal")
    assert ("a loss" in advice) == (kind == "imported")


def test_a_ranking_stops_when_the_items_are_the_limit():
    rng = np.random.default_rng(0)
    items = rng.normal(size=20)
    tables = {
        ("web", "dpo"): np.zeros((5, 20)),
        ("safety", "dpo"): items - items.mean() + rng.normal(0, 0.01, (5, 20)),
    }
    records = from_tables(
        tables, {"best": {"kind": "ranking", "eval": "bench", "at": "dpo"}}, evals=[rate_eval(rates=())]
    )
    results = summarise(with_design(records, looks=LOOKS))
    assert next_look(results.design, (), results.rankings) == Stopping("items", 5)
    assert "`margin`" in results.rankings[0].next_step


def test_under_until_the_seeds_to_add_reach_a_planned_look():
    needed = TTestPower().solve_power(0.5, alpha=Look(LOOKS, 4).level(0.05), power=0.8)
    assert 40 < needed < 70
    step = look({"safety": seeds_around(0.05, 10)})[0].next_step
    assert "70 more seeds" in step and "the planned look at 80" in step
