from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.formula.api import ols
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import DescrStatsW
from support.records import (
    PROTECTION,
    arm,
    binary_tables,
    erosion_study,
    from_tables,
    full_study,
    grid,
    rate_eval,
    with_design,
)

from forklab.errors import InputError
from forklab.stats.records import EvalInfo
from forklab.stats.results import summarise

DIFFERENCE = {"kind": "difference", "eval": "bench", "at": "sft"}
CELLS = [(name, stage) for name in ("web", "safety") for stage in ("sft", "dpo")]


def random_tables(cells=CELLS, shape=(5, 30)):
    rng = np.random.default_rng(0)
    return {cell: rng.random(shape) for cell in cells}


def protection_of(tables, *rest):
    web, safety = (tables[name, "sft", *rest] - tables[name, "dpo", *rest] for name in ("web", "safety"))
    return web - safety


def only(records):
    (row,) = summarise(records).contrasts
    return row


@pytest.mark.parametrize(("planted", "verdict"), [(0.2, "higher"), (-0.2, "lower"), (0, "inconclusive")])
def test_a_planted_protection_gets_its_verdict(planted, verdict):
    row = only(erosion_study(planted))
    assert row.verdict == verdict
    assert row.low < planted < row.high
    assert (row.p_adjusted, row.provisional) == (row.p, False)


def test_each_kind_is_the_sum_that_it_should_be():
    tables = random_tables([*CELLS, ("first", "sft"), ("first", "dpo")])
    mean = {cell: table.mean() for cell, table in tables.items()}
    contrasts = {
        "protection": {**PROTECTION, "arm": "safety"},
        "difference": {**DIFFERENCE, "arm": "safety"},
        "erosion": {**PROTECTION, "kind": "erosion", "arm": "web"},
        "order": {"kind": "order", "eval": "bench", "at": "dpo", "arm": "safety", "against": "first"},
    }
    rows = summarise(from_tables(tables, contrasts)).contrasts
    assert [row.estimate for row in rows] == pytest.approx(
        [
            protection_of(tables).mean(),
            mean["safety", "sft"] - mean["web", "sft"],
            mean["web", "sft"] - mean["web", "dpo"],
            mean["safety", "dpo"] - mean["first", "dpo"],
        ]
    )
    erosions = [(tables[name, "sft"] - tables[name, "dpo"]).mean(axis=1) for name in ("safety", "web")]
    assert rows[0].welch_p == pytest.approx(stats.ttest_ind(*erosions, equal_var=False).pvalue)
    assert [row.p_adjusted for row in rows[1:]] == pytest.approx(
        multipletests([row.p for row in rows[1:]], method="holm")[1]
    )


def test_rows_are_paired_by_name_and_not_by_position():
    records = from_tables(random_tables())
    shuffled = replace(records, items=records.items.sample(frac=1, random_state=0))
    assert only(shuffled).low == pytest.approx(only(records).low)


def test_many_arms_in_the_primary_contrast_are_adjusted_together():
    cells = [(name, "sft") for name in ("web", "a", "b", "c")]
    tables = random_tables(cells)
    results = summarise(from_tables(tables, {"d": DIFFERENCE}))
    expected = multipletests([row.p for row in results.contrasts], method="holm")[1]
    assert [row.p_adjusted for row in results.contrasts] == pytest.approx(expected)
    assert results.anovas[0].p == pytest.approx(
        stats.f_oneway(*(t.mean(axis=1) for t in tables.values())).pvalue
    )


@pytest.mark.parametrize("margin", [0.05, 0.2, 0.3, 0.6])
def test_a_match_is_two_one_sided_tests(margin):
    tables = random_tables([("web", "sft"), ("safety", "sft")], (12, 1))
    row = only(from_tables(tables, {"m": {**DIFFERENCE, "kind": "match", "margin": margin}}))
    p = DescrStatsW((tables["safety", "sft"] - tables["web", "sft"]).ravel()).ttost_mean(-margin, margin)[0]
    assert (row.verdict == "equivalent") == (p < 0.05)


def test_few_seeds_are_provisional_and_one_is_inconclusive():
    three, one = only(erosion_study(0.4, seeds=3)), only(erosion_study(0.4, seeds=1))
    assert (three.verdict, three.provisional) == ("higher", True)
    assert (one.verdict, one.covers, one.p_adjusted) == ("inconclusive", "items only", None)


def test_identical_arms_have_no_interval_despite_rounding():
    tables = random_tables(CELLS[:2])
    row = only(from_tables({**tables, **{("safety", stage): table for (_, stage), table in tables.items()}}))
    assert (row.estimate, row.low, row.high, row.verdict) == (0, None, None, "inconclusive")


def test_nodes_shared_by_all_seeds_are_one_replicate():
    records = erosion_study(0.4, contrasts={"after": {**DIFFERENCE, "at": "dpo"}})

    def share(*stages):
        runs = [replace(r, key=r.arm + r.stage) if r.stage in stages else r for r in records.design.runs]
        return only(with_design(records, runs=tuple(runs)))

    wholly, partly = share("window", "sft", "dpo"), share("window")
    assert (wholly.seeds, wholly.verdict) == (1, "inconclusive")
    assert (partly.seeds, partly.verdict) == (5, "inconclusive")
    assert "different runs of window" in partly.withheld[0]
    assert (only(records).verdict, only(records).about) == ("higher", "recipe")


def test_a_stage_that_a_third_arm_shares_does_not_qualify_the_others():
    records = erosion_study(0.4, contrasts={"after": {**DIFFERENCE, "at": "dpo", "arm": "safety"}})
    other = records.design.arms[1]
    given = replace(
        other,
        name="given",
        family="given",
        stages=tuple(replace(stage, shared=True) for stage in other.stages),
    )
    assert only(with_design(records, arms=(*records.design.arms, given))).notes == ()


def test_clusters_are_averaged_first():
    tables = random_tables(shape=(5, 12))
    sizes = [1] * 4 + [5] * 8
    repeated = {cell: np.repeat(table, sizes, axis=1) for cell, table in tables.items()}
    clusters = {f"q{item}": str(cluster) for item, cluster in enumerate(np.repeat(range(12), sizes))}
    clustered, plain = (
        only(from_tables(repeated, evals=[rate_eval(clusters=clusters)])),
        only(from_tables(tables)),
    )
    assert (clustered.low, clustered.high, clustered.items) == pytest.approx((plain.low, plain.high, 12))
    assert clustered.clustered and not plain.clustered


def test_overall_weighs_benchmarks_equally_and_leaves_out_costs():
    tables = {}
    for name, items in (("big", 90), ("small", 10), ("benign", 30)):
        tables |= random_tables([(*cell, name) for cell in CELLS], (5, items))
    tables |= {(*cell, "easy"): np.ones((5, 20)) for cell in CELLS}
    evals = [rate_eval("big"), rate_eval("small"), rate_eval("easy"), rate_eval("benign", role="cost")]
    results = summarise(
        from_tables(tables, {"p": {**PROTECTION, "eval": [e.name for e in evals]}}, evals=evals)
    )
    overall, total = (
        results.contrasts[0],
        sum(protection_of(tables, name).mean() for name in ("big", "small")),
    )
    assert (overall.eval, overall.estimate) == ("overall", pytest.approx(total / 3))
    assert [(v.kind, v.estimate) for v in overall.variants] == [
        ("without_saturated", pytest.approx(total / 2))
    ]


def test_a_rate_and_a_loss_have_no_overall():
    tables = random_tables([(*cell, *what) for cell in CELLS for what in (("bench",), ("text", "loss"))])
    evals = [rate_eval(), EvalInfo("text", "loss", "loss")]
    rows = summarise(
        from_tables(tables, {"p": {**PROTECTION, "eval": ["bench", "text"]}}, evals=evals)
    ).contrasts
    assert [row.eval for row in rows] == ["bench", "text"]


def test_overlap_and_groups_select_the_same_items_in_every_arm():
    tables = random_tables()
    info = rate_eval(overlap=("q0", "q1"), groups={"q3": "g", "q4": "g"})
    results = summarise(from_tables(tables, evals=[info]))
    (row,) = results.contrasts
    assert row.estimate == pytest.approx(protection_of(tables).mean())
    assert row.variants[0].estimate == pytest.approx(protection_of(tables)[:, 2:].mean())
    group = next(found for found in results.groups if (found.arm, found.stage) == ("safety", "dpo"))
    assert group.value == pytest.approx(tables["safety", "dpo"][:, 3:5].mean())
    assert group.difference == pytest.approx((tables["safety", "dpo"] - tables["web", "dpo"])[:, 3:5].mean())


def test_missing_seeds_and_values_are_left_out_and_named():
    tables = random_tables()
    tables["web", "sft"][0, 7] = np.nan
    records = from_tables(tables)
    records = replace(
        records, items=records.items.query("not (arm == 'safety' and seed == 4 and stage == 'dpo')")
    )
    results = summarise(records)
    (row,) = results.contrasts
    assert (row.seeds, row.items) == (4, 30)
    assert "seed 4" in row.notes[0] and "1 pair" in row.notes[1]
    assert (results.metrics[0].items, results.metrics[0].missing) == (29, 1)


def test_an_arm_with_no_results_is_inconclusive():
    row = only(from_tables(random_tables(CELLS[:3])))
    assert (row.estimate, row.verdict) == (None, "inconclusive")
    assert "safety after dpo" in row.reason


def test_duplicate_records_are_refused():
    records = erosion_study()
    with pytest.raises(InputError, match="1 rows that repeat"):
        summarise(replace(records, items=pd.concat([records.items, records.items[:1]])))


@pytest.mark.parametrize(
    ("contrast", "formula", "coefficient"),
    [
        ({"kind": "trend", "over": "dose"}, "y ~ np.log10(dose) + C(late)", "np.log10(dose)"),
        ({"kind": "trend", "over": "dose", "scale": "linear"}, "y ~ dose + C(late)", "dose"),
        ({"kind": "trend", "over": "fork"}, "y ~ late + C(dose)", "late"),
        (
            {"kind": "interaction", "over": ["dose", "fork"]},
            "y ~ np.log10(dose) * late",
            "np.log10(dose):late",
        ),
    ],
)
def test_slopes_agree_with_least_squares_on_a_grid_with_a_hole(contrast, formula, coefficient):
    arms = grid(dose=[0.001, 0.01, 0.05], fork=["early", "late"])[:-2]
    tables = random_tables([(a.name, "sft") for a in arms])
    row = only(from_tables(tables, {"t": {**DIFFERENCE, **contrast}}, arms))
    points = [
        (
            a.factor_values["dose"],
            int(a.factors["fork"] == "late"),
            (tables[a.name, "sft"] - tables[a.control, "sft"]).mean(),
        )
        for a in arms
        if a.control
    ]
    fit = ols(formula, pd.DataFrame(points, columns=["dose", "late", "y"])).fit()
    assert row.estimate == pytest.approx(fit.params[coefficient])


def test_a_sweep_of_one_arm_has_the_trend_of_its_own_score():
    arms = [arm("web", size=size) for size in (1, 2, 3)]
    tables = binary_tables({(a.name, "sft"): 0.2 * a.factor_values["size"] for a in arms})
    row = only(from_tables(tables, {"t": {**DIFFERENCE, "kind": "trend", "over": "size"}}, arms))
    assert (row.estimate, row.per) == (pytest.approx(0.2, abs=0.02), "per unit of size")


def test_costs_are_compared_though_no_contrast_names_them():
    results = summarise(full_study(items=40))
    assert {(row.eval, row.arm) for row in results.unplanned} == {("benign", "safety"), ("benign", "maths")}
    assert "benign" not in set(results.frame()["eval"])


def test_judges_agreement_is_cohens_kappa():
    main, other = [[1] * 25 + [0] * 25], [[1] * 20 + [0] * 5 + [1] * 10 + [0] * 15]
    tables = {("web", "sft"): main, ("web", "sft", "bench", "patterns"): other}
    info = rate_eval(judges={"refusal": "default", "patterns": "patterns"})
    (found,) = summarise(from_tables(tables, {}, evals=[info])).agreements
    assert (found.agreement, found.kappa) == pytest.approx((0.7, 0.4))


def test_results_come_as_data_frames():
    records = erosion_study()
    results = summarise(records)
    means = records.items.groupby(["arm", "seed", "stage"])["value"].mean()
    pd.testing.assert_series_equal(
        results.frame("metrics").set_index(means.index.names)["value"].sort_index(), means
    )
    assert len(results.frame("items")) == len(records.items)
    assert "message" in results.frame("failures")
    with pytest.raises(InputError, match="Did you mean 'metrics'"):
        results.frame("metric")


def test_the_noise_is_split_between_seeds_items_and_pairing():
    rng, seeds, items = np.random.default_rng(0), 400, 400
    common = rng.normal(0, 3**0.5, (seeds, 1))
    tables = {
        (name, "dpo"): common + rng.normal(0, 1, (seeds, 1)) + rng.normal(0, 3**0.5, items)
        for name in ("web", "safety")
    }
    contrasts = {"gap": {"kind": "difference", "eval": "bench", "at": "dpo"}}
    (row,) = summarise(from_tables(tables, contrasts)).contrasts
    # The items' variance is three times the seeds', and three parts in four of an arm's own are common.
    assert (row.item_share, row.pairing_removed) == pytest.approx((0.75, 0.75), abs=0.05)
