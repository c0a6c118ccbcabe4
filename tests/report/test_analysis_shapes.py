"""`analyze` on tables of other shapes than a long one with two stages and paired seeds."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.records import erosion_study, from_tables

import forklab
from forklab.cli import main
from forklab.errors import InputError
from forklab.report.answer import answer
from forklab.stats.contrasts.unpaired import compare
from forklab.stats.power import expected_error
from forklab.stats.records import EvalInfo, Records
from forklab.stats.results import summarise
from forklab.stats.scores import Scores, ScoreTable

ITEMS = erosion_study(items=20).items
UPDATE = {"from_stage": "sft", "to_stage": "dpo"}
NOISE = np.random.default_rng(0).normal(size=(2, 12))
WIDE = pd.DataFrame(
    {
        "arm": np.repeat(["web", "code"], 6),
        "seed": np.tile(range(6), 2),
        "sums": 40 + np.repeat([0, 4], 6) + NOISE[0],
        "facts": 55 + NOISE[1],
    }
)
LONG = WIDE.melt(["arm", "seed"], var_name="eval")


@pytest.fixture
def analyzed(tmp_path):
    def analyze(table, **options):
        table.to_csv(tmp_path / "table.csv", index=False)
        return forklab.analyze(tmp_path / "table.csv", **({"control": "web"} | options))

    return analyze


def on(results, name):
    return next(row for row in results.contrasts if row.eval == name)


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (WIDE, {}),
        (WIDE.rename(columns=str.title).reset_index().assign(notes="fine"), {"at": "dpo"}),
        (pd.concat([WIDE.assign(stage="sft", sums=np.nan), WIDE.assign(stage="dpo")]), {"at": "dpo"}),
        (pd.concat([WIDE.assign(item="a", facts=np.nan), WIDE.assign(item="b", sums=np.nan)]), {}),
        (WIDE.assign(lr=1e-4), {"evals": ["Sums", "facts"]}),
        (LONG, {}),
        (LONG.assign(stage="dpo", item="all"), {}),
    ],
)
def test_one_stage_gives_a_paired_t_test(table, options, analyzed):
    results = analyzed(table, **options)
    row = on(results, "sums")
    # Its p is the least, so its interval is that of the first step of Holm's method.
    expected = stats.ttest_rel(WIDE["sums"][6:], WIDE["sums"][:6]).confidence_interval(1 - 0.05 / row.tests)
    assert (row.name, row.verdict, row.outcome) == ("difference", "higher", "different")
    assert (row.low, row.high) == pytest.approx(tuple(expected))
    assert [info.name for info in results.design.evals] == ["sums", "facts"]
    assert not [alarm for alarm in results.alarms if alarm.kind.startswith("missing")]
    assert "`sums`" in " ".join(answer(results)[0].details) + answer(results)[0].text


def test_columns_that_may_be_misread_are_pointed_out(analyzed, caplog):
    analyzed(WIDE.assign(lr=1e-4, notes="fine"))
    analyzed(LONG.assign(checkpoint="dpo"))
    passed_over, setting, ignored = caplog.messages
    assert "'notes'" in passed_over and setting.endswith(": lr.") and "(checkpoint)" in ignored


@pytest.mark.parametrize(
    ("table", "options", "complaint"),
    [
        (WIDE.assign(sums=["1"] * 11 + ["crashed"]), {}, "table.csv:13, column 'sums'"),
        (pd.concat([WIDE, WIDE[:1]]), {}, r"(?s)table.csv:14, column 'sums' repeats .* named 'stage'"),
        (WIDE[["arm", "seed"]], {}, "has no scores"),
        (WIDE, UPDATE, "no column 'stage'"),
        (WIDE, {"lower_is_better": ["fact"]}, "Did you mean 'facts'"),
        (WIDE, {"lower_is_better": ["facts"], "higher_is_better": ["facts"]}, "under both"),
        (WIDE, {"control": None}, "Give --control"),
        (LONG.rename(columns={"value": "score"}), {}, "no column 'value'"),
        (LONG.rename(columns={"eval": "task"}), {}, "no column 'eval'"),
        (ITEMS, {}, "stages sft and dpo. Choose one with --at"),
        (ITEMS, {"at": "grpo"}, "no stage 'grpo'"),
        (ITEMS, {"at": "dpo", **UPDATE}, "either --at"),
        (ITEMS, {"to_stage": "dpo"}, "either --at"),
    ],
)
def test_what_cannot_be_understood_is_refused(table, options, complaint, analyzed):
    with pytest.raises(InputError, match=complaint):
        analyzed(table, **options)


def test_a_direction_sets_the_outcome_and_the_ranking(analyzed):
    table = pd.concat([ITEMS, ITEMS.assign(eval="flattery")])
    plain = analyzed(table, **UPDATE)
    assert [row.outcome for row in plain.contrasts] == ["different"] * 3
    told = analyzed(table, lower_is_better=["flattery"], rank=True, **UPDATE)
    assert [(row.eval, row.outcome) for row in told.contrasts] == [("bench", "better"), ("flattery", "worse")]
    winners = [(row.eval, row.stage, row.arm) for row in told.rankings if row.could_be_best]
    assert winners == [("bench", "dpo", "safety"), ("flattery", "dpo", "web")]


@pytest.mark.parametrize(
    ("name", "outcome"), [("val_loss", "worse"), ("accuracy", "better"), ("lossless", "different")]
)
def test_a_metrics_name_can_give_its_direction(name, outcome, analyzed):
    assert on(analyzed(WIDE.rename(columns={"sums": name})), name).outcome == outcome


def test_unpaired_seeds_get_welchs_interval(analyzed):
    table = WIDE.assign(seed=range(12))[:-1]
    results = analyzed(table, rank=True)
    expected = stats.ttest_ind(table["sums"][6:], table["sums"][:6], equal_var=False)
    row = on(results, "sums")
    assert (row.low, row.high, row.p) == pytest.approx(
        (*expected.confidence_interval(1 - 0.05 / row.tests), expected.pvalue)
    )
    assert "unpaired" in row.notes[0] and not row.provisional and not results.alarms
    assert expected_error(row.interval, row.seeds)[0] == pytest.approx(row.interval.error)
    winner = results.rankings[0]
    assert (winner.arm, winner.decided, winner.provisional) == ("code", True, False)
    assert winner.estimate == pytest.approx(table["sums"][6:].mean())
    failed = on(analyzed(table.assign(sums=table["sums"].mask(table["seed"] == 1))), "sums")
    assert "surviving seeds" in failed.caveats[0]


def test_unpaired_intervals_cover_with_the_noise_of_seeds_and_items():
    rng, covered, studies = np.random.default_rng(0), 0, 600
    rows = {("web", "dpo"): np.arange(13) < 5, ("code", "dpo"): np.arange(13) >= 5}
    for _ in range(studies):
        difficulty, cells = rng.normal(0, 5, 30), {}
        for cell, has in rows.items():
            noise = rng.normal(0, 1, (13, 1)) + rng.normal(0, 3, 30) + rng.normal(0, 3, (13, 30))
            cells[cell] = np.where(has[:, None], difficulty + noise, np.nan)
        table = ScoreTable(EvalInfo("e", "imported", "m"), "m", list(map(str, range(30))), None, cells, rows)
        scores = Scores(tuple(range(13)), {("e", "m"): table}, {})
        low, high = compare(scores, [table], dict(zip(rows, (-1.0, 1.0), strict=True))).interval.bounds()
        covered += low < 0 < high
    assert 0.93 <= covered / studies <= 0.975


def test_seeds_that_failed_in_a_study_are_not_taken_for_unpaired_ones():
    first, second = np.array([[1, 2, np.nan, np.nan], [np.nan, np.nan, 3, 5]])[:, :, None]
    contrast = {"gap": {"kind": "difference", "eval": "bench", "at": "dpo"}}
    records = from_tables({("web", "dpo"): first, ("code", "dpo"): second}, contrast)
    records = Records(records.design, records.items.dropna())
    assert summarise(records).contrasts[0].estimate is None


def test_older_lm_eval_logs_are_read(tmp_path):
    for (name, seed, stage), rows in ITEMS.groupby(["arm", "seed", "stage"]):
        (folder := tmp_path / name / str(seed) / stage).mkdir(parents=True)
        samples = [
            {"doc_id": n, "doc": {}, "target": 3, "resps": [["3"]], "doc_hash": f"h{n}", "exact_match": value}
            for values in (rows["value"], 0 * rows["value"])  # One pass for each of two filters.
            for n, value in enumerate(values)
        ]
        (log := folder / "samples_sums.jsonl").write_text("\n".join(map(json.dumps, samples)))
    results = forklab.analyze(tmp_path, control="web", **UPDATE)
    assert list(results.scores.tables) == [("sums", "exact_match"), ("sums", "exact_match,filter 2")]
    means = ITEMS.query("stage == 'dpo'").groupby("arm")["value"].mean()
    assert results.contrasts[0].estimate == pytest.approx(means["safety"] - means["web"])
    log.write_text("\n".join(map(json.dumps, samples[:21])))
    with pytest.raises(InputError, match="duplicate rows for document 0"):
        forklab.analyze(tmp_path, control="web", **UPDATE)


def test_the_command_ranks_without_a_control(tmp_path, capsys):
    WIDE.to_csv(tmp_path / "wide.csv")
    options = ["--rank", "--lower-is-better", "sums", "--eval", "sums", "--out", str(tmp_path / "out")]
    with pytest.raises(SystemExit) as stop:
        main(["analyze", str(tmp_path / "wide.csv"), *options])
    assert stop.value.code == 0 and "`web` is best in `sums`" in capsys.readouterr().out
