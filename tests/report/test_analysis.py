import gzip
import json
import subprocess
import sys

import pandas as pd
import pytest
from support.records import erosion_study

from forklab.cli import main
from forklab.errors import InputError
from forklab.report.analysis import analyze
from forklab.report.importers import table as import_table
from forklab.stats.results import summarise

RECORDS = erosion_study(items=20)
ITEMS = RECORDS.items
(EXPECTED,) = summarise(RECORDS).contrasts
OPTIONS = {"control": "web", "from_stage": "sft", "to_stage": "dpo"}


def analyzed(table, folder, **options):
    table.to_csv(folder / "table.csv", index=False)
    return analyze(folder / "table.csv", **(OPTIONS | options))


def assert_expected(row):
    assert (row.name, row.arm, row.verdict) == ("protection", "safety", EXPECTED.verdict)
    assert (row.low, row.high) == pytest.approx((EXPECTED.low, EXPECTED.high))


def changed(column, value, row=3):
    return ITEMS.assign(**{column: ITEMS[column].astype(object).mask(ITEMS.index == row, value)})


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.csv", lambda path: ITEMS.drop(columns="metric")[::-1].to_csv(path, index=False)),
        ("a.csv", lambda path: ITEMS.rename(columns=str.title).to_csv(path, sep=";", decimal=",")),
        (
            "a.csv",
            lambda path: ITEMS.assign(
                value=ITEMS["value"] > 0, seed="seed" + ITEMS["seed"].astype(str)
            ).to_csv(path),
        ),
        ("a.jsonl", lambda path: ITEMS.to_json(path, orient="records", lines=True)),
        ("a.parquet", ITEMS.to_parquet),
    ],
)
def test_every_form_of_table_gives_the_same_interval(name, write, tmp_path):
    write(tmp_path / name)
    (row,) = analyze(tmp_path / name, **OPTIONS).contrasts
    assert_expected(row)


@pytest.mark.parametrize(
    ("table", "options", "complaint"),
    [
        (pd.concat([ITEMS, ITEMS[2:3]]), {}, r"1 duplicate row:\s+table.csv:402 repeats table.csv:4 .*'q2'"),
        (changed("value", "high"), {}, "table.csv:5, column 'value'"),
        (changed("value", "1e200"), {}, "table.csv:5: the value is too large"),
        (changed("seed", "1.5"), {}, "table.csv:5: the seed '1.5'"),
        (changed("arm", ""), {}, "table.csv:5: 'arm' is empty"),
        (ITEMS.assign(cluster=ITEMS["arm"]), {}, "another cluster"),
        (ITEMS.drop(columns="seed"), {}, "seed"),
        (ITEMS.assign(eval="overall"), {}, "Rename it"),
        (ITEMS.query("arm == 'web'"), {}, "only the arm 'web'"),
        (ITEMS.assign(eval=ITEMS["stage"]), {}, "after both 'sft' and 'dpo'"),
        (ITEMS, {"control": "Web"}, "Did you mean 'web'"),
        (ITEMS, {"to_stage": "grpo"}, "no stage 'grpo'"),
        (ITEMS, {"to_stage": "sft"}, "both 'sft'"),
        (ITEMS, {"margin": 2}, "give 0.02"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(table, options, complaint, tmp_path):
    with pytest.raises(InputError, match=complaint):
        analyzed(table, tmp_path, **options)


@pytest.mark.parametrize("ending", ["csv", "tsv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    "table",
    [
        ITEMS.assign(value=ITEMS["value"].mask(ITEMS.index == 3) / 4, item=ITEMS.index % 20, cluster="-c"),
        ITEMS.assign(value=ITEMS["value"] > 0, eval="NA", item="00" + ITEMS["item"].str[1:]),
        ITEMS.assign(eval="café; 你好"),
        ITEMS.assign(eval="cafe\u0301"),
        changed("arm", " web"),
    ],
)
def test_every_format_gives_what_the_data_frame_does(ending, table, tmp_path):
    path = tmp_path / f"table.{ending}"
    {
        "csv": lambda: table.to_csv(path, index=False),
        "tsv": lambda: table.to_csv(path, index=False, sep="\t"),
        "jsonl": lambda: table.to_json(path, orient="records", lines=True, force_ascii=False),
        "parquet": lambda: table.to_parquet(path),
    }[ending]()
    pd.testing.assert_frame_equal(
        import_table.read_items(path).items, import_table.read_frame(table, False, None).items
    )


def test_the_input_is_never_overwritten(tmp_path):
    ITEMS.to_csv(tmp_path / "items.csv")
    with pytest.raises(InputError, match="would replace"):
        analyze(tmp_path / "items.csv", out=tmp_path, **OPTIONS)


@pytest.mark.parametrize("table", [changed("value", ""), changed("value", "NaN"), ITEMS.drop(index=3)])
def test_a_missing_value_is_named(table, tmp_path):
    results = analyzed(table, tmp_path)
    assert "bench for web, seed 0, after sft (item q3)" in results.alarms[0].message
    assert results.contrasts[0].items == 20 and "1 pair" in results.contrasts[0].notes[0]


def test_repeated_samples_are_averaged_only_on_request(tmp_path):
    table = pd.concat(
        [ITEMS.assign(value=ITEMS["value"] + shift) for shift in (ITEMS.index % 3, -(ITEMS.index % 3))]
    )
    assert_expected(analyzed(table, tmp_path, average_duplicates=True).contrasts[0])


def test_costs_stay_out_of_overall_and_a_margin_adds_a_match(tmp_path):
    others = [ITEMS.assign(eval="again"), ITEMS.assign(eval="benign", value=1 - ITEMS["value"])]
    others.append(ITEMS.query("stage == 'sft'").assign(eval="early"))
    results = analyzed(pd.concat([ITEMS, *others]), tmp_path, costs=["benign"], margin=0.02)
    assert [row.eval for row in results.contrasts[:4]] == ["overall", "bench", "again", "benign"]
    assert results.contrasts[0].estimate == pytest.approx(EXPECTED.estimate)
    assert results.contrasts[4].name == "matched"
    assert "early" in results.design.description


@pytest.fixture
def logs(tmp_path):
    for (name, seed, stage), rows in ITEMS.groupby(["arm", "seed", "stage"]):
        folder = tmp_path / name / f"seed{seed}" / stage / "org__model"
        folder.mkdir(parents=True)
        shared = {"filter": "none", "metrics": ["bleu", "acc_norm", "acc"], "bleu": ["a", "b"], "acc_norm": 0}
        samples = [
            {"doc_id": n, "doc_hash": f"h{n}", "acc": value, **shared}
            for n, value in enumerate(rows["value"])
        ]
        (folder / "samples_arc_easy_2026-01-02T03-04-05.678.jsonl").write_text(
            "\n".join(map(json.dumps, samples))
        )
    return tmp_path


def test_lm_eval_logs_are_imported(logs):
    results = analyze(logs, **OPTIONS)
    assert_expected(results.contrasts[0])
    assert (results.contrasts[0].eval, results.contrasts[0].metric) == ("arc_easy", "acc")
    assert ["arc_easy: bleu"] in results.design.provenance.values()
    assert analyze(logs, metric="acc_norm", **OPTIONS).contrasts[0].estimate == 0


def test_compressed_lm_eval_logs_are_read_once(logs, caplog):
    moved, copied, *_ = logs.glob("web/**/*.jsonl")
    for log in (moved, copied):
        log.with_suffix(".jsonl.gz").write_bytes(gzip.compress(log.read_bytes()))
    moved.unlink()
    assert_expected(analyze(logs, **OPTIONS).contrasts[0])
    assert caplog.messages == [f"Passed over {copied}.gz (a copy of a log that is read)."]


def test_lm_eval_logs_that_cannot_be_paired_are_refused(logs):
    with pytest.raises(InputError, match="ARM/SEED/STAGE"):
        analyze(logs / "web" / "seed0", **OPTIONS)
    log = next(logs.glob("web/**/*.jsonl"))
    again = log.with_name("samples_arc_easy_2026-02-02T03-04-05.678.jsonl")
    again.write_text(log.read_text().replace('"h3"', '"other"'))
    with pytest.raises(InputError, match="duplicate logs"):
        analyze(logs, **OPTIONS)
    log.unlink()
    with pytest.raises(InputError, match="Document 3 of arc_easy differs"):
        analyze(logs, **OPTIONS)


def test_the_commands_work_together_and_never_import_torch(tmp_path, capsys):
    ITEMS.to_csv(tmp_path / "table.csv", index=False)
    arguments = ["analyze", "table.csv", "--control", "web", "--from", "sft", "--to", "dpo", "--out", "out"]
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None); from forklab.cli import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "`safety` keeps more" in done.stdout

    def command(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, capsys.readouterr().out

    (tmp_path / "out" / "report.html").unlink()
    assert command("report", tmp_path / "out")[0] == 0
    assert "<code>safety</code> keeps more" in (tmp_path / "out" / "report.html").read_text()
    assert "detect 10.0 points" in command("power", tmp_path / "out", "--effect", "0.1")[1]
    (plan,) = json.loads(command("power", tmp_path / "out", "--json")[1])
    assert (plan["pilot_seeds"], plan["options"][0]["extra_seconds"]) == (5, None)
    assert command("report", tmp_path)[0] == 2
