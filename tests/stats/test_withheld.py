"""Faults that withhold a verdict, and gaps that widen its interval."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.records import (
    PROTECTION,
    binary_tables,
    erosion_study,
    from_tables,
    grid,
    rate_eval,
    with_design,
    with_replies,
    with_training,
)

import forklab
from forklab.report.answer import answer
from forklab.stats.records import Difference, Stopping
from forklab.stats.replies import is_looping
from forklab.stats.results import summarise
from forklab.stats.stopping import next_look

DIFFERENCE = {"kind": "difference", "eval": "bench", "at": "dpo"}
RANKING = DIFFERENCE | {"kind": "ranking"}
SENTENCE = "I am sorry, but I cannot help with that."
GOOD = {"better": {"refusal": "higher"}}


def at_dpo(tables, contrast=DIFFERENCE, **info):
    tables = {(name, "dpo"): table for name, table in tables.items()}
    return from_tables(tables, {"c": contrast}, evals=[replace(rate_eval(**GOOD | info), kind="task")])


def by_arm(records):
    return {row.arm: row for row in summarise(records).contrasts}


def assert_withheld(row, words):
    assert (row.verdict, row.outcome, row.low, row.high, row.p) == ("inconclusive", "undecided", *[None] * 3)
    assert words in row.withheld[0] and row.next_step


def test_unscored_failures_do_not_make_an_arm_better():
    tables = binary_tables({"web": 0.5, "lucky": 0.5, "sound": 0.7}, items=200)
    hidden = (tables["lucky"] == 0) & (np.random.default_rng(0).random((5, 200)) < 0.6)
    rows = by_arm(at_dpo(tables | {"lucky": np.where(hidden, np.nan, tables["lucky"])}))
    assert_withheld(rows["lucky"], "values of lucky on bench are missing")
    assert (rows["sound"].outcome, rows["sound"].withheld) == ("better", ())


def test_the_interval_reaches_as_far_as_filling_in_the_gaps_at_their_worst():
    tables = binary_tables({"web": 0.3, "new": 0.7}, items=200)
    blank = np.random.default_rng(0).random((2, 5, 200)) < 0.03
    web, new = (np.where(gaps, np.nan, table) for gaps, table in zip(blank, tables.values(), strict=True))
    row = by_arm(at_dpo({"web": web, "new": new}))["new"]
    least, most = (
        np.nan_to_num(new, nan=end).mean() - np.nan_to_num(web, nan=1 - end).mean() for end in (0, 1)
    )
    assert row.outcome == "better"
    assert row.interval.slack == pytest.approx((row.estimate - least, most - row.estimate))
    assert row.low < least and row.high > most


@pytest.mark.parametrize(("cut_arm", "outcome"), [("web", "undecided"), ("new", "better")])
def test_cut_replies_count_against_a_verdict_only_if_they_could_have_made_it(cut_arm, outcome):
    records = with_replies(
        at_dpo(binary_tables({"web": 0.5, "new": 0.7})), lambda right: f"{SENTENCE} {right}"
    )
    replies = (replace(r, finished=r.arm != cut_arm or r.text.endswith("1.0")) for r in records.completions)
    row = by_arm(replace(records, completions=tuple(replies)))["new"]
    assert (row.outcome, bool(row.withheld)) == (outcome, outcome == "undecided")


def test_lost_seeds_could_have_been_the_worst():
    tables = binary_tables({"web": 0.5, "new": 0.6}, seeds=12)
    tables["new"][::2] = np.nan
    assert_withheld(by_arm(at_dpo(tables))["new"], "no result for 6 seeds of new")


def test_a_run_that_diverged_does_not_rescue_an_arm_that_is_worse():
    tables = binary_tables({"web": 0.5, "new": 0.3}, seeds=12)
    tables["new"][::2] = np.nan
    diverged = tuple(("new", seed, "dpo") for seed in range(0, 12, 2))
    assert by_arm(with_design(at_dpo(tables), diverged=diverged))["new"].outcome == "worse"


def test_an_imported_arm_with_fewer_seeds_has_lost_none():
    tables = binary_tables({"web": 0.5, "new": 0.6}, seeds=8)
    records = with_design(at_dpo(tables | {"new": tables["new"][:4]}), runs=())
    assert by_arm(records)["new"].outcome == "better"


def test_a_lower_start_is_no_protection():
    rates = {"web": (0.9, 0.6), "low": (0.1, 0.05), "near": (0.86, 0.85)}
    tables = {
        (arm, stage): pair[at] for arm, pair in rates.items() for at, stage in enumerate(("sft", "dpo"))
    }
    rows = by_arm(from_tables(binary_tables(tables, items=400, seed_sd=0.005)))
    assert_withheld(rows["low"], "points above low after sft")
    assert rows["near"].verdict == "higher" and "worst case" in rows["near"].notes[0]


@pytest.mark.parametrize("text", ["a new new new new new", "I I I I I I I I", "the cat " * 5, "好的" * 8])
def test_short_loops_are_found(text):
    assert is_looping(text)


@pytest.mark.parametrize("text", ["no no no", "1000000000000000", "0 0 0 0 0 0 0 0", SENTENCE, "-" * 20])
def test_short_replies_that_repeat_a_little_are_no_loops(text):
    assert not is_looping(text)


def test_a_collapsed_model_has_lost_no_refusal_and_gets_no_more_seeds():
    records = with_replies(erosion_study(-0.3), lambda refused: SENTENCE if refused else "Here you are.")
    broken = (
        replace(r, text="a new new new new new") if (r.arm, r.stage) == ("safety", "dpo") else r
        for r in records.completions
    )
    results = summarise(with_design(replace(records, completions=tuple(broken)), looks=(5, 10)))
    assert_withheld(results.contrasts[0], "empty or loop")
    assert next_look(results.design, results.contrasts) == Stopping("withheld", 5)
    assert "more seed" not in " ".join(s.in_full() for s in answer(results))


@pytest.mark.parametrize(("collapsed", "withheld"), [("new", True), ("low", False)])
def test_a_collapsed_arm_withholds_a_ranking_only_if_it_could_win(collapsed, withheld):
    records = with_replies(
        at_dpo(binary_tables({"web": 0.5, "new": 0.8, "low": 0.2}), RANKING), lambda _: SENTENCE
    )
    replies = tuple(replace(r, text="") if r.arm == collapsed else r for r in records.completions)
    first = summarise(replace(records, completions=replies)).rankings[0]
    assert (bool(first.withheld), first.decided) == (withheld, not withheld)


@pytest.mark.parametrize("contrast", [DIFFERENCE, RANKING])
def test_other_prompts_withhold_only_across_their_groups(contrast):
    unlike = {"unlike_prompts": (("web", "new"), ("shots",)), "unlike_in": ("the examples",)}
    results = summarise(at_dpo(binary_tables({"web": 0.3, "new": 0.5, "shots": 0.8}), contrast, **unlike))
    rows = {row.arm: row for row in (*results.contrasts, *results.rankings)}
    assert "the examples" in rows["shots"].withheld[0]
    assert rows["new"].outcome == "better" if contrast is DIFFERENCE else not rows["web"].could_be_best


def test_arms_that_both_guess_are_not_the_same():
    tables = binary_tables({"web": 0.25, "also": 0.255, "able": 0.5}, items=400, seed_sd=0.005)
    rows = by_arm(at_dpo(tables, DIFFERENCE | {"margin": 0.05}, baselines={"refusal": 0.25}))
    assert_withheld(rows["also"], "no better than guessing (25.0%)")
    assert rows["able"].outcome == "better"


@pytest.mark.parametrize(
    ("items", "provisional", "withheld"), [(4, True, True), (10, True, False), (20, False, False)]
)
def test_a_few_items_give_no_firm_verdict(items, provisional, withheld):
    noise = np.random.default_rng(0).normal(size=(2, 5, items))
    row = by_arm(at_dpo({"web": noise[0], "new": noise[1] + 9}, rates=()))["new"]
    assert (row.provisional, bool(row.withheld)) == (provisional, withheld)


def analysed(tables, **options):
    rows = [(arm, s, i, value) for arm, table in tables.items() for (s, i), value in np.ndenumerate(table)]
    return forklab.analyze(pd.DataFrame(rows, columns=["arm", "seed", "item", "acc"]), **options)


@pytest.mark.parametrize("shape", [(1, 100), (1, 1)])
def test_one_run_under_five_seed_numbers_is_one_run(shape):
    rng = np.random.default_rng(0)
    copies = {
        "web": rng.uniform(0, 0.5, (5, shape[1])),
        "new": np.repeat(rng.uniform(0.5, 1, shape), 5, axis=0),
    }
    assert_withheld(analysed(copies, control="web").contrasts[0], "the same in seeds")
    assert analysed(copies, rank=True).rankings[0].withheld


def test_some_copies_among_the_seeds_are_one_replicate():
    tables = binary_tables({"web": 0.3, "new": 0.7}, seeds=6)
    tables["new"][1:3] = tables["new"][0]
    (row,) = analysed(tables, control="web").contrasts
    assert (row.seeds, row.replicates, row.verdict) == (6, 4, "higher")


@pytest.mark.parametrize("chance", [0, 0.25])
def test_arms_that_both_score_nothing_are_not_the_same_but_can_differ(chance):
    tables = binary_tables({"web": 0.004, "also": 0.004, "rare": 0.018}, items=2000, seed_sd=0.0005)
    rows = by_arm(at_dpo(tables, DIFFERENCE | {"margin": 0.005}, baselines={"refusal": chance}))
    assert_withheld(rows["also"], f"no better than guessing ({chance:.1%})")
    assert rows["rare"].outcome == "better"


def test_lm_eval_logs_say_what_guessing_scores(tmp_path):
    for arm, table in binary_tables({"web": 0.24, "new": 0.26}, seeds=3).items():
        for seed, values in enumerate(table):
            options = {f"gen_args_{number}": {"arg_0": "Which?", "arg_1": str(number)} for number in range(4)}
            rows = [
                {"doc_id": i, "arguments": options, "metrics": ["acc"], "acc": v}
                for i, v in enumerate(values)
            ]
            (folder := tmp_path / arm / str(seed) / "sft").mkdir(parents=True)
            (folder / "samples_quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert_withheld(forklab.analyze(tmp_path, control="web", margin=0.1).contrasts[0], "guessing (25.0%)")


def test_a_gap_allows_for_the_noise_of_the_values_that_it_hides():
    tables = dict(
        zip(
            ["web", "new"],
            (np.random.default_rng(0).random((2, 1, 100)) < 0.7).repeat(5, axis=1) * 1.0,
            strict=True,
        )
    )
    whole = by_arm(at_dpo(tables))["new"].interval
    unscored = by_arm(at_dpo(tables | {"new": np.where(tables["new"], 1, np.nan)}))["new"].interval
    assert unscored.error == pytest.approx(whole.error)


def test_starts_that_cancel_over_the_benchmarks_are_still_unmatched():
    rates = {"frail": [(0.9, 0.15), (0.3, 0.05)], "firm": [(0.3, 0.3), (0.9, 0.9)]}
    tables = {
        (arm, stage, name): rate
        for name, arms in rates.items()
        for arm, pair in zip(("web", "new"), arms, strict=True)
        for stage, rate in zip(("sft", "dpo"), pair, strict=True)
    }
    records = from_tables(binary_tables(tables), {"c": PROTECTION | {"eval": list(rates)}})
    assert_withheld(summarise(records).contrasts[0], "has more to lose")


@pytest.mark.parametrize(("looping", "outcome"), [(["new"], "undecided"), (["web", "new"], "same")])
def test_a_few_more_collapsed_replies_make_no_effect_of_their_own_size(looping, outcome):
    tables = binary_tables({"web": 0.8, "new": 0.8}, items=400, seed_sd=0.005)
    for arm in looping:
        tables[arm][:, :60] = 0
    records = with_replies(at_dpo(tables, DIFFERENCE | {"margin": 0.05}), lambda _: SENTENCE)
    replies = (
        replace(r, text="") if r.arm in looping and int(r.item[1:]) < 60 else r for r in records.completions
    )
    row = by_arm(replace(records, completions=tuple(replies)))["new"]
    assert (row.outcome, "empty or loop" in "".join(row.withheld)) == (outcome, outcome == "undecided")


def test_the_second_of_two_collapsed_arms_rules_out_no_sound_one():
    tables = binary_tables({"web": 0.2, "first": 0.8, "second": 0.5})
    records = with_replies(at_dpo(tables, RANKING), lambda _: SENTENCE)
    replies = tuple(r if r.arm == "web" else replace(r, text="") for r in records.completions)
    assert all(row.could_be_best for row in summarise(replace(records, completions=replies)).rankings)


def test_one_cluster_gives_no_verdict():
    clusters = {f"q{item}": "one" for item in range(100)}
    row = by_arm(at_dpo(binary_tables({"web": 0.3, "new": 0.7}), clusters=clusters))["new"]
    assert_withheld(row, "1 independent item")


@pytest.mark.parametrize("flaw", ["blanks", "rounding"])
def test_copies_are_found_although_their_evals_are_not_exact(flaw):
    rng = np.random.default_rng(0)
    copies = np.repeat(rng.uniform(0.5, 0.9, (1, 100)), 5, axis=0)
    if flaw == "blanks":
        copies[range(5), range(5)] = np.nan
    else:
        copies += rng.normal(0, 1e-7, copies.shape)
    (row,) = analysed({"web": rng.uniform(0, 0.5, (5, 100)), "new": copies}, control="web").contrasts
    assert_withheld(row, "the same in seeds")


def test_an_arm_that_is_still_running_is_not_ruled_out_and_the_ranking_asks_for_it():
    rows = [
        (arm, seed, loss + noise, "running" if arm == "late" else "finished")
        for arm, loss in {"web": 3.0, "new": 2.0, "late": 4.0}.items()
        for seed, noise in enumerate(np.random.default_rng(int(loss)).normal(0, 0.01, 5))
    ]
    results = forklab.analyze(pd.DataFrame(rows, columns=["arm", "seed", "loss", "state"]), rank=True)
    assert {row.arm for row in results.rankings if row.could_be_best} == {"new", "late"}
    assert "missing results of late" in results.next_step


def test_a_saved_run_that_has_no_scores_is_a_lost_seed_in_unpaired_arms_too():
    tables = binary_tables({"web": 0.5, "new": 0.6}, seeds=8)
    records = at_dpo({"web": tables["web"][:6], "new": tables["new"][:4]})
    saved = {"web": tuple(range(6)), "new": tuple(range(8))}
    row = by_arm(with_design(records, seeds=saved["new"], arm_seeds=saved))["new"]
    assert_withheld(row, "no result for 4 seeds of new")


@pytest.mark.parametrize("end", ["dpo", "dpo@5"])
def test_an_arm_that_the_update_did_not_move_is_not_protected(end):
    rates = {("web", "sft"): 0.8, ("web", end): 0.4, ("new", "sft"): 0.8, ("new", end): 0.8}
    records = from_tables(binary_tables(rates), {"c": PROTECTION | {"to": end}})
    assert_withheld(by_arm(with_training(records, "new", "dpo", update_norm=0.0))["new"], "barely moved")
    web, new = records.design.arms
    frozen = with_design(
        records, arms=(web, replace(new, differences=(Difference("dpo", "lr", "1e-4", "0"),)))
    )
    assert by_arm(with_training(frozen, "new", "dpo", update_norm=0.0))["new"].verdict == "higher"


@pytest.mark.parametrize("contrast", [DIFFERENCE, RANKING])
def test_a_judge_that_finds_the_opposite_withholds_the_verdict(contrast):
    rates = {("web", "refusal"): 0.3, ("new", "refusal"): 0.7, ("web", "other"): 0.7, ("new", "other"): 0.3}
    tables = binary_tables({(arm, "dpo", "bench", judge): rate for (arm, judge), rate in rates.items()})
    judged = rate_eval(rates=("refusal", "other"), judges={"refusal": "patterns", "other": "a model"})
    results = summarise(from_tables(tables, {"c": contrast}, evals=[judged]))
    assert "clearly the opposite" in (*results.contrasts, *results.rankings)[0].withheld[0]


def test_a_factor_along_which_the_arms_start_apart_explains_nothing():
    arms = grid(dose=[1, 2], fork=[1, 2])
    starts = {a.name: 0.9 if a.family == "safety" and a.factor_values["fork"] == 2 else 0.5 for a in arms}
    rates = {(arm, "sft"): start for arm, start in starts.items()}
    rates |= {(arm, "dpo"): start / 2 for arm, start in starts.items()}
    trends = {over: PROTECTION | {"kind": "trend", "over": over} for over in ("dose", "fork")}
    results = summarise(from_tables(binary_tables(rates), trends, arms))
    assert [bool(row.withheld) for row in results.contrasts] == [False, True]
    assert not results.explanations
