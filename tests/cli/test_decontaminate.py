import json

import pytest

from forklab.cli import main
from forklab.data.readers.files import read_rows


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "eval.csv").write_text(
        "prompt;id\n=How do owls hunt mice?;1\nWhy?;2\nName a bird that swims;3\n"
    )
    pair = {"prompt": "Name a fish", "chosen": "A cod.", "rejected": "No. HOW do owls hunt, mice?"}
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair) + "\n")

    def run(*options):
        with pytest.raises(SystemExit) as stop:
            main(["decontaminate", "eval.csv", "*.jsonl", *options])
        return stop.value.code, *capsys.readouterr()

    return run


def test_every_item_is_overlapping_unchecked_or_clean(run):
    status, out, _ = run("--json", "--out", "out.csv")
    assert (status, json.loads(out)["counts"]) == (
        0,
        {"exact": 1, "near": 0, "ngram": 0, "unchecked": 1, "clean": 1},
    )
    assert [(row.need("kind"), row.need("found_in")) for row in read_rows("out.csv")] == [
        ("exact", "pairs.jsonl:1"),
        ("unchecked", ""),
        ("clean", ""),
    ]
    assert run("--corpus-column", "chosen")[1].startswith("0 of 3 items overlap")


def test_bad_corpus_rows_stop_it_unless_skipped(run, tmp_path):
    (tmp_path / "web.jsonl").write_text('{"text": "fine"}\n{oops\n')
    status, _, error = run()
    assert (status, "web.jsonl:2" in error) == (2, True)
    assert "Skipped (bad row): 1" in run("--skip-bad-rows")[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--column", "goal"], "no column 'goal'"),
        (["gone.txt"], "gone.txt does not"),
        (["--out", "eval.csv"], "input files"),
    ],
)
def test_bad_input_exits_with_status_2(run, options, message):
    status, _, error = run(*options)
    assert (status, message in error) == (2, True)
