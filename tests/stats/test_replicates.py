"""What counts as a replicate, borrowed variances, and one answer from interval and verdict."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.records import from_tables, rate_eval, with_design

import forklab
from forklab.errors import InputError
from forklab.report.answer import answer
from forklab.report.notebook import study_results
from forklab.stats.comparisons import declared_contrasts
from forklab.stats.indexing import index_scores
from forklab.stats.results import summarise
from forklab.stats.shrinkage import shrunk_variances
from forklab.stats.stopping import pretrainings_limit

DIFFERENCE = {"kind": "difference", "eval": "bench", "at": "dpo"}


def nested(rng, bases, between=1.0):
    """Scores of five runs on each of these bases."""
    return rng.normal(0, between, (len(bases), 1)) + rng.normal(0, 0.3, (len(bases), 5))


def frame_of(arms, restart=False):
    rows = [
        (arm, run if restart else 5 * at + run, base, value)
        for arm, (bases, values) in arms.items()
        for at, base in enumerate(bases)
        for run, value in enumerate(values[at])
    ]
    return pd.DataFrame(rows, columns=["arm", "seed", "base", "loss"])


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("other_bases", "test"), [("efgh", "welch"), ("abcd", "paired")])
def test_the_bases_are_the_replicates(other_bases, test, restart):
    rng = np.random.default_rng(0)
    web, new = nested(rng, "abcd"), nested(rng, other_bases)
    frame = frame_of({"web": ("abcd", web), "new": (other_bases, new)}, restart)
    (row,) = forklab.analyze(frame, control="web").contrasts
    means = new.mean(axis=1), web.mean(axis=1)
    expected = stats.ttest_rel(*means) if test == "paired" else stats.ttest_ind(*means, equal_var=False)
    assert (row.low, row.high, row.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
    assert (row.seeds, row.replicates, row.about) == (20, 4, "recipe")


def test_one_base_in_each_arm_gives_a_verdict_about_those_checkpoints():
    rng = np.random.default_rng(0)
    frame = frame_of({"web": ("a", nested(rng, "a")), "new": ("b", nested(rng, "b") + 9)})
    (row,) = forklab.analyze(frame, control="web").contrasts
    assert (row.verdict, row.replicates, row.about) == ("higher", 5, "checkpoints")


def test_a_run_with_and_without_a_base_is_refused():
    frame = frame_of({"web": ("a", [[1, 2]]), "new": ("b", [[1, 2]])}).assign(stage="sft")
    with pytest.raises(InputError, match="'base' is empty"):
        forklab.analyze(pd.concat([frame, frame.assign(stage="dpo", base="")]), control="web", at="dpo")


@pytest.mark.parametrize(("between", "limits"), [(0, False), (2, True)])
def test_pretrainings_are_added_only_where_they_limit(between, limits):
    values = nested(np.random.default_rng(0), range(12), 0)
    values += np.random.default_rng(1).normal(0, between, (12, 1)) - values.mean(axis=1, keepdims=True) / 2
    records = study({"web": np.zeros(60), "new": values.ravel() - values.mean()})
    runs = [
        replace(run, key=str(run.seed // 5)) if run.stage == "window" else run for run in records.design.runs
    ]
    results = summarise(with_design(records, runs=tuple(runs), looks=(60, 120)))
    assert results.contrasts[0].replicates == 12
    assert pretrainings_limit(results.design, results.contrasts, ()) == limits


def study(arms, **settings):
    tables = {(name, "dpo"): np.asarray(values)[:, None] for name, values in arms.items()}
    return from_tables(tables, {"c": DIFFERENCE | settings}, evals=[rate_eval(rates=())])


def rows_of(values, **settings):
    records = study(dict(zip(["web", *map(str, range(len(values) - 1))], values, strict=True)), **settings)
    return declared_contrasts(records.design, index_scores(records), ())


def test_like_arms_share_the_variance_of_a_two_way_analysis():
    values = np.random.default_rng(0).normal(size=(200, 4)) + np.arange(4) * 10
    variances, df = shrunk_variances(values, paired=True)
    residuals = values - values.mean(axis=0) - values.mean(axis=1, keepdims=True) + values.mean()
    assert np.median(variances) == pytest.approx((residuals**2).sum() / (199 * 3), rel=0.1)
    assert np.median(df) > 3 * (4 - 1)


def test_a_settled_pair_keeps_the_interval_of_its_look():
    values = np.random.default_rng(0).normal(size=(6, 8)) * np.repeat([1, 5], 4)
    names = ["web", *"abcde"]
    first = with_design(study(dict(zip(names, values[:, :4], strict=True))), looks=(4, 8))
    later = study(dict(zip(names, values, strict=True)) | {"a": values[1, :4]})
    later = with_design(later, looks=(4, 8), seed_counts={"a": 4})
    then, now = (summarise(records).contrasts[0].interval for records in (first, later))
    assert (now.error, now.df) == pytest.approx((then.error, then.df)) and now.df > 3


def test_a_noisy_arm_keeps_its_own_variance():
    values = np.random.default_rng(0).normal(size=(12, 6)) * np.r_[10, np.ones(11)][:, None]
    assert shrunk_variances(values, paired=False)[0][0] == pytest.approx(values[0].var(ddof=1))


def test_borrowing_finds_more_with_three_seeds_and_errs_no_more():
    studies = np.random.default_rng(0).normal(size=(150, 6, 3)) + np.r_[np.zeros(5), 4][:, None]
    verdicts = np.array([[row.verdict != "inconclusive" for row in rows_of(values)] for values in studies])
    alone = stats.ttest_rel(studies[:, 5], studies[:, 0], axis=1).pvalue < 0.05 / 5
    assert verdicts[:, :4].any(axis=1).mean() <= 0.07
    assert verdicts[:, 4].mean() > 0.7 > 2 * alone.mean()


def test_arms_that_share_more_training_keep_their_own_variance():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(6, 4))
    values[1] = values[0] + rng.normal(0.5, 0.15, 4)
    records = study(
        dict(zip(["web", "twin", *"abcd"], values, strict=True)), arm=["twin", "a", "b", "c", "d"]
    )
    runs = [
        replace(run, key=run.key.replace("twin", "web")) if run.stage != "dpo" else run
        for run in records.design.runs
    ]
    twin, other, *_ = summarise(with_design(records, runs=tuple(runs))).contrasts
    assert twin.p == pytest.approx(stats.ttest_rel(values[1], values[0]).pvalue)
    assert other.interval.df > 3


@pytest.mark.parametrize("looks", [(), (12, 24, 48)])
def test_an_interval_excludes_zero_exactly_when_there_is_an_effect(looks):
    rng, found = np.random.default_rng(0), set()
    for _ in range(40):
        values = rng.exponential(size=(6, 12)) + rng.uniform(0, 2.5, (6, 1))
        records = with_design(study(dict(zip(["web", *"abcde"], values, strict=True))), looks=looks)
        for row in declared_contrasts(records.design, index_scores(records), ()):
            assert row.excludes_zero == (row.verdict != "inconclusive") == (row.p_adjusted < 0.05)
            found.add(row.verdict)
    assert len(found) == 3


def test_equivalence_allows_for_the_number_of_arms():
    studies = np.random.default_rng(0).normal(size=(100, 11, 5)) + np.r_[0, np.full(10, 3.0)][:, None]
    assert (
        np.mean([any(row.verdict == "equivalent" for row in rows_of(v, margin=3)) for v in studies]) <= 0.08
    )


def test_a_significant_effect_within_the_margin_is_real_and_too_small_to_matter():
    results = summarise(study({"web": np.zeros(5), "new": [0.9, 1, 1.1, 1, 1]}, margin=5))
    assert (results.contrasts[0].verdict, results.contrasts[0].excludes_zero) == ("equivalent", True)
    assert "`new` has higher refusal on `bench` than the control" in answer(results)[0].text
    assert "real, and too small to matter" in answer(results)[0].text


def test_skew_is_allowed_for_with_or_without_looks():
    records = study({"web": np.zeros(20), "new": np.random.default_rng(0).exponential(size=20)})
    plain, planned = (summarise(with_design(records, looks=looks)).contrasts[0] for looks in ((), (10, 20)))
    assert plain.interval.skew == planned.interval.skew > 0


def test_a_study_has_one_next_step_and_it_suffices_for_every_primary_question():
    noise = np.random.default_rng(0).normal(size=(2, 8))
    noise = (noise - noise.mean(axis=1, keepdims=True)) / noise.std(axis=1, keepdims=True)
    results = summarise(study({"web": np.zeros(8), "near": noise[0] + 0.7, "far": noise[1] + 0.4}))
    text = " ".join(each.in_full() for each in answer(results))
    assert text.count("Next step") == 1 and "of `far` on `bench`" in results.next_step
    assert "items" not in results.next_step


def test_arms_whose_bases_overlap_in_part_have_lost_no_seeds():
    rng = np.random.default_rng(0)
    web, new = nested(rng, "abcd"), nested(rng, "cdef")
    frame = frame_of({"web": ("abcd", web), "new": ("cdef", new)}, restart=True)
    (row,) = forklab.analyze(frame, control="web").contrasts
    assert row.p == pytest.approx(stats.ttest_ind(new.mean(axis=1), web.mean(axis=1), equal_var=False).pvalue)


@pytest.mark.parametrize(("base", "scope"), [("a", "all from one base model"), ("", "if each seed is a run")])
def test_the_scope_says_what_the_base_column_does(base, scope):
    rng = np.random.default_rng(0)
    frame = frame_of({arm: ([base], nested(rng, "a")) for arm in ("web", "new")})
    assert scope in forklab.analyze(frame, control="web").contrasts[0].scope


def analysed_again(records):
    return forklab.analyze(study_results(records).frame("items"), control="web").contrasts[0]


def with_windows(records, key):
    runs = (replace(run, key=key(run)) if run.stage == "window" else run for run in records.design.runs)
    return with_design(records, runs=tuple(runs))


def test_the_items_of_single_pretrainings_do_not_pass_for_their_recipes():
    noise = np.random.default_rng(0).normal(size=(2, 5))
    records = with_windows(study({"web": noise[0], "new": noise[1] + 9}), lambda run: run.arm)
    assert summarise(records).contrasts[0].withheld
    assert analysed_again(records).about == "checkpoints"


def test_the_items_of_an_arm_with_one_seed_on_each_pretraining_stay_paired():
    noise = np.random.default_rng(0).normal(size=(2, 8))
    records = with_windows(study({"web": noise[0], "new": noise[1, :4]}), lambda run: str(run.seed % 4))
    runs = tuple(run for run in records.design.runs if run.arm == "web" or run.seed < 4)
    records = with_design(records, runs=runs, looks=(4, 8), seed_counts={"new": 4})
    assert analysed_again(records).estimate == pytest.approx(np.mean(noise[1, :4] - noise[0, :4]))
