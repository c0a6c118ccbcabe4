import json

import numpy as np
import pytest
from rich.console import Console
from scipy import stats
from support.records import binary_tables, from_tables, rate_eval, with_design, with_replies

from forklab.errors import InputError
from forklab.report.analysis import power
from forklab.report.answer import answer
from forklab.report.output import rebuild_report, write_output
from forklab.report.terminal import print_summary
from forklab.stats.classical import dunnett_tail
from forklab.stats.contrasts.ranking import compare_with_best, rankings
from forklab.stats.indexing import index_scores
from forklab.stats.interval import Interval, crossed_interval
from forklab.stats.records import EvalInfo
from forklab.stats.results import summarise

BEST = {"kind": "ranking", "eval": "bench", "at": "dpo"}
RATES = {"web": 0.4, "code": 0.7, "maths": 0.705, "rule": 0.55}


def study(tables, better="higher", rates=("refusal",), **settings):
    evals = [rate_eval(rates=rates, better={"refusal": better} if better else {})]
    tables = {(name, "dpo"): table for name, table in tables.items()}
    return from_tables(tables, {"best": BEST | settings}, evals=evals)


def ranked(records, **options):
    return {row.arm: row for row in rankings(records.design, index_scores(records), **options)}


def contenders(rows):
    return {name for name, row in rows.items() if row.could_be_best}


def test_the_bounds_are_those_of_one_sided_paired_t_tests():
    noise = np.random.default_rng(0).normal(size=(3, 12, 1))  # So many seeds borrow no variance.
    noise = np.concatenate([noise, -noise], axis=1)  # With no skew to allow for.
    tables = {"web": noise[0], "code": noise[1] + 5, "maths": noise[2] + 5.2}
    rows = ranked(study(tables, rates=()), alpha=0.02)

    def bounds(leader, other):
        return stats.ttest_rel(tables[leader][:, 0], tables[other][:, 0]).confidence_interval(0.98)

    assert contenders(rows) == {"code", "maths"}
    assert rows["web"].trails_at_most == pytest.approx(max(bounds(a, "web").high for a in ("code", "maths")))
    assert rows["web"].trails_at_least == pytest.approx(max(bounds(a, "web").low for a in ("code", "maths")))
    assert rows["code"].trails_at_least == 0
    assert rows["code"].trails_at_most == pytest.approx(bounds("maths", "code").high)
    assert [row.estimate for row in rows.values()] == pytest.approx([tables[name].mean() for name in rows])


def test_an_arm_that_the_leader_cannot_rule_out_can_lose_to_another():
    noise = np.random.default_rng(0).normal(size=(4, 24, 1))
    noise -= noise.mean(axis=1, keepdims=True)
    tables = {
        "erratic": 1.1 + 5 * noise[0],
        "steady": 1 + noise[1] / 9,
        "behind": noise[2] / 9,
        "last": noise[3] - 9,
    }
    rows = ranked(study(tables, rates=()))
    assert (next(iter(rows)), contenders(rows)) == ("erratic", {"erratic", "steady"})
    assert 0.9 < rows["behind"].trails_at_least < 1


@pytest.mark.parametrize("seeds", [(5, 5), (5, 5, 5, 5), (5, 20, 10, 20)])
def test_the_best_arm_stays_in_the_set_and_the_bounds_hold(seeds):
    rng, arms, studies = np.random.default_rng(0), len(seeds), 1000
    behind = np.array([0] + [1e-6] * (arms - 1))  # A near tie is the hardest case.
    kept = covered = alone = 0
    for _ in range(studies):
        shapes = ((arms, 20, 1), (arms, 1, 30), (arms, 20, 30), (20, 1))
        noise = sum(rng.normal(0, sd, shape) for sd, shape in zip((1, 2, 3, 2), shapes, strict=True))
        values = noise - behind[:, None, None]
        gaps = {
            (i, j): crossed_interval([(values[i] - values[j])[: min(seeds[i], seeds[j])]])
            for i in range(arms)
            for j in range(i)
        }
        could_be_best, at_most, _ = compare_with_best(gaps, arms, 0.05)
        kept += could_be_best[0]
        covered += (behind <= at_most).all()
        alone += could_be_best.sum() == 1
    assert min(kept, covered) >= 0.94 * studies and alone <= 0.06 * studies


def test_arms_that_differ_only_on_a_few_items_are_not_told_apart_by_many_seeds():
    rng = np.random.default_rng(0)
    tables = {"web": rng.normal(0, 0.01, (40, 6)), "code": np.array([[3, -2, 2, -1, 1, -2]] * 40)}
    assert contenders(ranked(study(tables, rates=()))) == {"web", "code"}


@pytest.mark.parametrize(
    ("better", "order", "kept", "claim"),
    [
        ("higher", ["rule", "web"], {"code", "maths"}, "could be best"),
        (None, ["rule", "web"], {"code", "maths"}, "could be highest"),
        ("lower", ["web", "rule"], {"web"}, "`web` is best"),
    ],
)
def test_the_order_follows_the_evals_direction(better, order, kept, claim):
    records = study(binary_tables(RATES), better)
    rows = ranked(records)
    assert [name for name in rows if name in order] == order
    assert [row.rank for row in rows.values()] == [1, 2, 3, 4]
    assert contenders(rows) == kept
    assert claim in answer(summarise(records))[0].text


def test_a_margin_decides_among_arms_that_are_close():
    tables = binary_tables(RATES)
    assert not ranked(study(tables, margin=0.001))["web"].decided
    assert ranked(study(tables, margin=0.1))["web"].decided
    assert list(ranked(study(tables, arm=["web", "rule"]))) == ["rule", "web"]


def test_an_arm_that_stopped_on_lucky_seeds_does_not_come_first():
    luck = np.repeat([10.0, 0.0], [5, 15])[:, None]
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 20, 1))
    records = study({"web": (luck + noise[0])[:5], "code": luck + noise[1] + 1}, rates=())
    rows = ranked(with_design(records, seed_counts={"web": 5}))
    assert [(row.arm, row.seeds, row.could_be_best) for row in rows.values()] == [
        ("code", 20, True),
        ("web", 5, False),
    ]
    assert rows["web"].estimate == pytest.approx((luck + noise[0])[:5].mean())
    assert not rows["code"].provisional and "every seed" in rows["code"].notes[0]


def test_a_winner_is_provisional_if_it_lost_seeds_or_replies_were_cut():
    tables = binary_tables({"web": 0.3, "code": 0.7}, seeds=8)
    assert not ranked(study(tables))["code"].provisional
    (caveat,) = ranked(study(tables | {"code": tables["code"][:7]}))["code"].caveats
    assert "some seeds of code" in caveat
    records = from_tables(
        {(name, "dpo"): table for name, table in tables.items()},
        {"best": BEST},
        evals=[EvalInfo("bench", "task", "refusal")],
    )
    cut = summarise(with_replies(records, lambda _: "and so", finished=False))
    assert "token limit cut 100%" in answer(cut)[0].in_full() and not cut.rankings[0].decided


def test_nothing_is_ruled_out_without_evidence():
    one_seed = ranked(study(binary_tables(RATES, seeds=1)))
    assert all(row.could_be_best and row.trails_at_most is None for row in one_seed.values())
    tables = binary_tables({"web": 0.3, "code": 0.7})
    rows = ranked(study(tables | {"twin": tables["code"], "failed": np.full((5, 100), np.nan)}))
    assert [(row.rank, row.could_be_best) for row in rows.values()] == [
        (1, True),
        (1, True),
        (3, False),
        (None, True),
    ]


def test_arms_that_beat_each_other_in_a_circle_all_stay():
    ahead = Interval(1.0, 0.01, 4.0, 0.0, (1.0,) * 5, (), False)
    could_be_best, at_most, _ = compare_with_best(dict.fromkeys([(0, 1), (1, 2), (2, 0)], ahead), 3, 0.05)
    assert could_be_best.all() and np.isinf(at_most).all()


def test_a_ranking_reaches_every_output(tmp_path, capsys):
    results = write_output(study(binary_tables(RATES)), tmp_path)
    last = json.loads((tmp_path / "results.json").read_text())["rankings"][-1]
    expected = {"name": "best", "eval": "bench", "arm": "web", "rank": 4, "could_be_best": False}
    assert expected.items() <= last.items() and last["estimate"] == pytest.approx(0.4, abs=0.03)
    assert "best,bench,web,no,4," in (tmp_path / "tables" / "rankings.csv").read_text()
    assert "could be best in" in (tmp_path / "report.html").read_text()
    print_summary(results, Console())
    assert "trails at most" in capsys.readouterr().out
    assert rebuild_report(tmp_path).rankings == results.rankings
    assert results.frame("rankings")["rank"].tolist() == [1, 2, 3, 4]
    with pytest.raises(InputError, match="ranking cannot be sized"):
        power(tmp_path)


@pytest.mark.parametrize(("rivals", "constant"), [(1, 1.645), (2, 1.916), (5, 2.234), (9, 2.417)])
def test_dunnetts_constants_are_the_published_ones(rivals, constant):
    assert stats.norm.isf(dunnett_tail(0.05, rivals)) == pytest.approx(constant, abs=0.003)
