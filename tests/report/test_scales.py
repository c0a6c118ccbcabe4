"""What `analyze` takes for a score, which scores it pools, and with what weights."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.records import erosion_study

import forklab
from forklab.cli import main
from forklab.errors import InputError
from forklab.report.importers.names import is_no_score
from forklab.report.output import rebuild_report, write_output

NOISE = np.random.default_rng(0).normal(0, 0.004, (3, 10))
NEW = np.repeat([0, 1], 5)
RUNS = pd.DataFrame({"arm": np.repeat(["web", "new"], 5), "seed": np.tile(range(5), 2)})
WIDE = RUNS.assign(arc_acc=0.6 + 0.05 * NEW + NOISE[0], sums=0.3 - 0.02 * NEW + NOISE[1])


def gap(values):
    return np.asarray(values)[5:].mean() - np.asarray(values)[:5].mean()


def estimates(table, **options):
    return {row.eval: row.estimate for row in forklab.analyze(table, control="web", **options).contrasts}


EXPECTED = {name: gap(WIDE[name]) for name in ("arc_acc", "sums")}
EXPECTED["overall"] = sum(EXPECTED.values()) / 2


@pytest.mark.parametrize("long", [False, True])
def test_errors_and_settings_are_left_out_unless_named(long, caplog):
    table = WIDE.assign(acc_stderr=0.01 + NOISE[2] / 9, lr=1e-4, epoch=1.0, Runtime=3000 + 1e4 * NOISE[2])
    table = table.melt(["arm", "seed"], var_name="eval") if long else table.assign(dose=0.1 * NEW)
    assert estimates(table) == pytest.approx(EXPECTED)
    assert "acc_stderr, lr, epoch" in caplog.text
    assert estimates(table, evals=["Runtime"]).popitem()[1] == pytest.approx(gap(1e4 * NOISE[2]))


def test_names_of_scores_and_of_other_numbers():
    others = """acc_stderr,none stderr_acc acc_std ci_low train/learning_rate train/global_step _step _runtime
        eval/samples_per_second train/grad_norm total_flos params.beta num_fewshot grad_acc_steps data_seed"""
    scores = """race_high time_qa seed_bench val_acc_epoch acc_id gsm8k_5_shot date_understanding win_rate
        sem_eval eval/loss mmlu_high_school_statistics system_prompt_following acc_norm,none pass@1"""
    assert [name for name in (others + " " + scores).split() if is_no_score(name)] == others.split()


def test_a_column_in_percent_is_converted_or_not_pooled():
    assert estimates(WIDE.assign(arc_acc=100 * WIDE["arc_acc"])) == pytest.approx(EXPECTED)
    unknown = WIDE.assign(sums=100 * WIDE["sums"])
    assert "overall" not in estimates(unknown)
    assert "different scales" in forklab.analyze(unknown, control="web").design.description


@pytest.mark.parametrize(("name", "factor"), [("bpb", 1), ("val_loss", 1), ("mt_bench", 20)])
def test_other_units_are_not_pooled(name, factor):
    table = RUNS.assign(mmlu=WIDE["arc_acc"] * (1 if factor == 1 else 100), **{name: WIDE["sums"] * factor})
    assert "overall" not in estimates(table) | estimates(table.melt(["arm", "seed"], var_name="eval"))


@pytest.mark.parametrize("column", ["arc_acc", "sums"])
@pytest.mark.parametrize("rows", [NEW == 1, np.arange(10) == 3])
def test_runs_in_percent_beside_runs_in_fractions_are_refused(column, rows):
    with pytest.raises(InputError, match=f"'{column}' is .* fractions beside percent"):
        estimates(WIDE.assign(**{column: WIDE[column] * np.where(rows, 100, 1)}))


def test_weights_give_the_t_interval_of_the_weighted_mean_and_are_kept(tmp_path):
    WIDE.to_csv(tmp_path / "t.csv", index=False)
    options = [
        "--control",
        "web",
        "--rank",
        "--eval",
        "Sums=3",
        "--eval",
        "arc_acc",
        "--out",
        str(tmp_path / "o"),
    ]
    with pytest.raises(SystemExit, match="0"):
        main(["analyze", str(tmp_path / "t.csv"), *options])
    results, mean = rebuild_report(tmp_path / "o"), (3 * WIDE["sums"] + WIDE["arc_acc"]) / 4
    row = results.contrasts[0]
    assert (row.low, row.high) == pytest.approx(stats.ttest_rel(mean[5:], mean[:5]).confidence_interval())
    ranked = {arm.arm: arm.estimate for arm in results.rankings if arm.eval == "overall"}
    assert ranked == pytest.approx(mean.groupby(RUNS["arm"]).mean().to_dict())
    assert {row.eval: row.estimate for row in results.contrasts} == pytest.approx(
        EXPECTED | {"overall": gap(mean)}
    )


def test_weights_pool_losses_and_keep_their_direction():
    table = RUNS.assign(web_loss=10 * WIDE["arc_acc"], code_loss=10 * WIDE["sums"])
    row = forklab.analyze(table, control="web", evals={"web_loss": 4, "code_loss": 1}).contrasts[0]
    assert (row.estimate, row.outcome) == (
        pytest.approx(gap(8 * WIDE["arc_acc"] + 2 * WIDE["sums"])),
        "worse",
    )


def test_the_other_weights_hold_when_a_saturated_benchmark_is_left_out():
    table = WIDE.assign(easy=0.995 + NOISE[2] / 9)
    row = forklab.analyze(table, control="web", evals={"arc_acc": 9, "sums": 1, "easy": 2}).contrasts[0]
    (variant,) = row.variants
    assert variant.label.endswith("saturated easy")
    assert variant.estimate == pytest.approx(gap(0.9 * WIDE["arc_acc"] + 0.1 * WIDE["sums"]))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"evals": {"sums": 0, "arc_acc": 1}}, "above zero"),
        ({"evals": {"sums": 2, "loss": 1}}, "different scales"),
        ({"evals": {"sums": 2, "arc_acc": 1}, "costs": ["sums"]}, "no cost"),
        ({"evals": {"sums": 2, "arc_acc": 1}, "lower_is_better": ["sums"]}, "lower on sums"),
    ],
)
def test_weights_that_cannot_apply_are_refused(options, complaint):
    with pytest.raises(InputError, match=complaint):
        estimates(WIDE.assign(loss=2 + NOISE[2]), **options)


@pytest.mark.parametrize(
    ("column", "state"), [("State", "crashed"), ("Status", "RUNNING"), ("status", "killed")]
)
@pytest.mark.parametrize("long", [False, True])
def test_unfinished_runs_are_lost_seeds(column, state, long):
    table = WIDE.assign(**{column: "finished"})
    stopped = table.iloc[[6, 7]].assign(arc_acc=0.1, sums=0.0, **{column: state})
    table = pd.concat([stopped, table.drop(6)])  # Seed 2 was run again, and seed 1 was not.
    table = table.melt(["arm", "seed", column], var_name="eval") if long else table
    results = forklab.analyze(table, control="web")
    row = next(row for row in results.contrasts if row.eval == "sums")
    assert row.per_seed == pytest.approx({s: WIDE["sums"][5 + s] - WIDE["sums"][s] for s in (0, 2, 3, 4)})
    assert [(f.label, state.lower() in f.message) for f in results.failures] == [("new/seed 1", True)]


def test_an_item_that_failed_is_a_score():
    items = erosion_study(items=20).items
    with_status = items.assign(status=np.where(items["value"] == 1, "passed", "failed"))
    assert estimates(with_status, at="dpo") == estimates(items, at="dpo")


def test_losses_of_two_tokenizers_are_compared_per_byte():
    per_byte = 1.2 - 0.1 * NEW + NOISE[0]
    table = RUNS.assign(loss=per_byte * (1 + NEW), bits_per_byte=per_byte)
    long = table.melt(["arm", "seed"], var_name="metric").assign(eval="text")
    assert estimates(long) == pytest.approx({"text": gap(per_byte)})
    assert estimates(table.assign(tokenizer=RUNS["arm"])) == pytest.approx({"bits_per_byte": gap(per_byte)})
    with pytest.raises(InputError, match="different tokenizers"):
        estimates(long, metric="loss")
    same = table.assign(loss=2 * per_byte).melt(["arm", "seed"], var_name="metric").assign(eval="text")
    assert estimates(same) == pytest.approx({"text": 2 * gap(per_byte)})


def test_items_carry_the_planned_looks(tmp_path):
    records = erosion_study(items=20)
    looks = (len(records.design.seeds), 20, 40)
    results = write_output(replace(records, design=replace(records.design, looks=looks)), tmp_path)
    update, row = {"control": "web", "from_stage": "sft", "to_stage": "dpo"}, results.contrasts[0]
    for items in (tmp_path / "items.csv", results.frame("items"), results.frame("scores")):
        back = forklab.analyze(items, **update).contrasts[0]
        assert (back.low, back.high) == pytest.approx((row.low, row.high))
    assert forklab.analyze(records.items, **update).contrasts[0].low > row.low
    with pytest.raises(InputError, match="Leave out --looks"):
        forklab.analyze(tmp_path / "items.csv", looks=looks[:1], **update)


@pytest.mark.parametrize("ending", ["", "/acc"])
def test_subjects_beside_their_group_are_left_out(ending):
    law, art, sums = WIDE["arc_acc"], WIDE["sums"] + NOISE[2], WIDE["sums"]
    scores = {"exam": (law + art) / 2, "exam_law": law, "exam_art": art}
    scores |= {"sums": sums, "sums_hard": sums / 2, "sums_harder": sums / 3}  # These are no parts of `sums`.
    found = estimates(RUNS.assign(**{name + ending: values for name, values in scores.items()}))
    kept = [gap(values) for name, values in scores.items() if not name.startswith("exam_")]
    assert list(found.values()) == pytest.approx([np.mean(kept), *kept])
