import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import asdict, replace

import pytest
from datatrove.data import Document
from filelock import FileLock
from support.cluster import Cluster
from support.filters import prose, prose_filter, write_rows

from forklab.curate.filter import Filter, save_filter
from forklab.curate.pipeline import CascadeFilter
from forklab.errors import InputError, NodeError
from forklab.nodes import shard
from forklab.nodes.dispatch import Job, execute
from forklab.runner.apply import WORK, apply_filter
from forklab.store.atomic import read_json


def make_corpus(path, count):
    rows = [{"id": index, "text": document.text} for index, document in enumerate(prose(count, 4))]
    rows[3] |= {"text": "", "note": "line\u2028break", "large": 2**70}
    rows[4] |= {"note": "line\u2028break"}
    return write_rows(path, rows), rows


def written(out, side):
    return [
        json.loads(line) for file in sorted((out / side).iterdir()) for line in file.read_text().splitlines()
    ]


def documents_saved(out):
    records = filter(None, map(read_json, out.glob("_work/work/*/record.json")))
    return sum(sum(record["documents"].values()) for record in records)


def assert_sorted_exactly(out, rows):
    reasons = prose_filter()[1].reasons([row["text"] for row in rows])
    kept, dropped = (sorted(written(out, side), key=lambda row: row["id"]) for side in ("kept", "dropped"))
    assert kept == [row for row, why in zip(rows, reasons, strict=True) if not why]
    assert dropped == [row | {"filter_reason": why} for row, why in zip(rows, reasons, strict=True) if why]
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["input"], summary["kept"], summary["dropped"]) == (len(rows), len(kept), len(dropped))
    assert summary["reasons"] == Counter(filter(None, reasons))
    # Shards, blocks and interruptions count each document once.
    cascade = prose_filter()[1]
    whole = cascade.compare(cascade.examine([row["text"] for row in rows])[1])
    assert summary["comparison"] == [asdict(gap) for gap in whole.gaps] != []


def test_a_killed_run_resumes_inside_a_file(tmp_path):
    (corpus, rows), out = make_corpus(tmp_path / "corpus.jsonl", 4000), tmp_path / "out"
    script = "from forklab import cli; from forklab.nodes import shard; shard._BLOCK_ROWS = 10; cli.main()"
    command = [sys.executable, "-c", script, "curate", "apply", prose_filter()[0], corpus, "--out", out]
    with subprocess.Popen(command) as process:
        while process.poll() is None and documents_saved(out) < 50:
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    assert not (out / "summary.json").exists()
    with next(out.glob("_work/work/*/kept")).open("a") as file:
        file.write('{"id": 1, "text": "written after the last rec')
    notes, before = [], documents_saved(out)
    apply_filter(prose_filter()[0], corpus, out, progress=notes.append)
    assert 50 <= before < 4000
    assert notes[0] == f"resuming after {before:,} documents"
    assert sum(file.stat().st_size for file in (out / WORK).rglob("*") if file.is_file()) < 10_000
    assert_sorted_exactly(out, rows)


def test_stripes_of_one_file_resume_without_overlap(tmp_path, monkeypatch):
    (corpus, rows), out = make_corpus(tmp_path / "corpus.jsonl", 200), tmp_path / "out"
    monkeypatch.setattr(shard, "_BLOCK_ROWS", 7)
    monkeypatch.setattr(
        "forklab.runner.apply._shares", lambda *_: [shard.Share([str(corpus)], n, 3, None) for n in range(3)]
    )
    calls, examine = [], Filter.examine
    folder = prose_filter()[0]

    def failing(cascade, texts):
        calls.append(texts)
        if len(calls) % 4 == 0:
            raise KeyboardInterrupt
        return examine(cascade, texts)

    monkeypatch.setattr(Filter, "examine", failing)
    while not (out / "summary.json").exists():
        try:
            apply_filter(folder, corpus, out)
        except KeyboardInterrupt:
            assert documents_saved(out)
    assert len(calls) > 30
    assert sorted(row["id"] for side in shard.SIDES for row in written(out, side)) == list(range(len(rows)))


@pytest.mark.slow
def test_two_workers_share_a_file(tmp_path):
    (corpus, rows), out = make_corpus(tmp_path / "corpus.jsonl", 101), tmp_path / "out"
    apply_filter(prose_filter()[0], corpus, out, workers=2)
    assert_sorted_exactly(out, rows)
    assert len(list((out / "kept").iterdir())) == 2


def test_only_lost_output_is_made_again(tmp_path, monkeypatch):
    (_, rows), out = make_corpus(tmp_path / "all.jsonl", 60), tmp_path / "out"
    corpus = [write_rows(tmp_path / f"{start}.jsonl", rows[start : start + 20]) for start in (0, 20, 40)]
    monkeypatch.setattr("forklab.runner.apply._TASK_BYTES", 1)
    apply_filter(prose_filter()[0], corpus, out)
    untouched = (out / "kept" / "00000.jsonl").stat().st_mtime_ns
    (out / "kept" / "00001.jsonl").unlink()
    (out / "dropped" / "00002.jsonl").write_text("")
    apply_filter(prose_filter()[0], corpus, out)
    assert_sorted_exactly(out, rows)
    assert (out / "kept" / "00000.jsonl").stat().st_mtime_ns == untouched


def test_a_changed_filter_or_corpus_needs_a_restart(tmp_path):
    (corpus, _), out = make_corpus(tmp_path / "corpus.jsonl", 50), tmp_path / "out"
    folder, cascade = prose_filter()
    assert apply_filter(folder, corpus, out)["kept"] > 0
    save_filter(replace(cascade, thresholds={**cascade.thresholds, "combined": -99.0}), tmp_path / "strict")
    with pytest.raises(InputError, match="The filter changed"):
        apply_filter(tmp_path / "strict", corpus, out)
    assert apply_filter(tmp_path / "strict", corpus, out, restart=True)["kept"] == 0
    _, rows = make_corpus(corpus, 20)
    with pytest.raises(InputError, match="The filter and corpus changed"):
        apply_filter(folder, corpus, out)
    apply_filter(folder, corpus, out, restart=True)
    assert_sorted_exactly(out, rows)


def test_bad_rows_stop_the_run_or_are_counted(tmp_path, capfd):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.jsonl").write_text('{"text": "the cat"}\n{"text": \n{"other": 1}\n{"text": "a"}\n[')
    (tmp_path / "in" / "b.csv").write_text("text\nthe dog\n")
    with pytest.raises(InputError, match=r"a\.jsonl:2.*--skip-bad-rows"):
        apply_filter(prose_filter()[0], tmp_path / "in", tmp_path / "out")
    assert "Traceback" not in capfd.readouterr().err
    summary = apply_filter(prose_filter()[0], tmp_path / "in", tmp_path / "out", skip_bad_rows=True)
    assert (summary["input"], summary["reasons"]["unreadable"]) == (6, 3)
    assert sum(len(written(tmp_path / "out", side)) for side in shard.SIDES) == 6


def test_output_never_lands_on_input_or_on_other_work(tmp_path):
    folder, (corpus, _) = prose_filter()[0], make_corpus(tmp_path / "corpus.jsonl", 9)
    with pytest.raises(InputError, match="inside the corpus"):
        apply_filter(folder, tmp_path, tmp_path / "out")
    apply_filter(folder, corpus, tmp_path / "out")
    with pytest.raises(InputError, match="both input and output"):
        apply_filter(folder, tmp_path / "out" / "kept", tmp_path / "out", restart=True)
    with (
        FileLock(tmp_path / "out" / WORK / "lock"),
        pytest.raises(InputError, match="Another `apply`"),
    ):
        apply_filter(folder, corpus, tmp_path / "out")
    (tmp_path / "kept").mkdir()
    with pytest.raises(InputError, match="would be overwritten"):
        apply_filter(folder, corpus, tmp_path, restart=True)


def test_the_datatrove_step_keeps_what_the_filter_keeps():
    folder, cascade = prose_filter()
    texts = [document.text for document in prose(40, 6)]
    kept = CascadeFilter(folder, batch_size=16).run(
        Document(text, str(index)) for index, text in enumerate(texts)
    )
    expected = [text for text, reason in zip(texts, cascade.reasons(texts), strict=True) if reason is None]
    assert [document.text for document in kept] == expected != []


@pytest.mark.parametrize("restart", [False, True])
def test_task_files_from_before_the_store_are_taken_over(tmp_path, monkeypatch, restart):
    """Release 9b8152a kept each task's record, and its unfinished output, at the top of `_work`."""
    (_, rows), out = make_corpus(tmp_path / "all.jsonl", 40), tmp_path / "out"
    corpus = [write_rows(tmp_path / f"{start}.jsonl", rows[start : start + 20]) for start in (0, 20)]
    monkeypatch.setattr("forklab.runner.apply._TASK_BYTES", 1)
    apply_filter(prose_filter()[0], corpus, out)
    for node in map(read_json, out.glob("_work/nodes/*/node.json")):
        number = node["identity"]["number"]
        (out / WORK / f"{number:05d}.progress").write_text(json.dumps(node["result"] | {"done": number == 0}))
    for side in shard.SIDES:
        (out / side / "00001.jsonl").rename(out / WORK / f"00001.{side}")
    shutil.rmtree(out / WORK / "nodes")
    notes = []
    apply_filter(prose_filter()[0], corpus, out, restart=restart, progress=notes.append)
    assert notes[0] == ("1 of 2 tasks done" if restart else "resuming after 40 documents")
    assert not [*(out / WORK).glob("0*"), *(out / WORK / "work").iterdir()]
    assert_sorted_exactly(out, rows)


def test_slurm_gets_a_job_for_each_worker_and_the_options(tmp_path, monkeypatch):
    (_, rows), out = make_corpus(tmp_path / "all.jsonl", 60), tmp_path / "out"
    corpus = [write_rows(tmp_path / f"{start}.jsonl", rows[start : start + 20]) for start in (0, 20, 40)]
    monkeypatch.setattr("forklab.runner.apply._TASK_BYTES", 1)
    cluster = Cluster(monkeypatch, limit=0, refusal="invalid partition")
    with pytest.raises(NodeError, match=r"Slurm refused.*Check --slurm"):
        apply_filter(prose_filter()[0], corpus, out, workers=2, executor="slurm")
    cluster.limit = 9
    options = {"partition": "cpu", "time": "4:00:00", "cpus-per-task": "3", "exclusive": "", "job-name": "k5"}
    apply_filter(prose_filter()[0], corpus, out, workers=2, executor="slurm", slurm=options)
    assert_sorted_exactly(out, rows)
    assert len(cluster.scripts) == 2
    for script in cluster.scripts:
        for option in ("partition=cpu", "time=4:00:00", "cpus-per-task=3", "exclusive", "mem-per-cpu=2G"):
            assert f"#SBATCH --{option}\n" in script
        assert "--job-name=k5-" in script and "--cpus-per-task=1" not in script


def test_a_job_that_was_queued_before_a_restart_writes_nothing(tmp_path, monkeypatch):
    (corpus, _), out = make_corpus(tmp_path / "corpus.jsonl", 20), tmp_path / "out"
    Cluster(monkeypatch)
    apply_filter(prose_filter()[0], corpus, out, executor="slurm")
    (job,) = read_json(next(out.glob("_work/slurm/*/jobs.json")))
    other = write_rows(tmp_path / "other.jsonl", [{"id": 0, "text": "the cat"}])
    apply_filter(prose_filter()[0], other, out, restart=True)
    assert "was restarted" in execute(Job.from_json(job)).message
    assert sum(len(written(out, side)) for side in shard.SIDES) == 1


@pytest.mark.slow
@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="run it under scripts/slurm-loopback.sh")
def test_slurm_reports_a_bad_row_and_then_resumes(tmp_path):
    (corpus, rows), out = make_corpus(tmp_path / "corpus.jsonl", 41), tmp_path / "the output"
    options = {"workers": 2, "executor": "slurm", "slurm": {"partition": "main", "mem": "500M"}}
    apply_filter(prose_filter()[0], corpus, out, **options)
    assert_sorted_exactly(out, rows)
    corpus.write_text(corpus.read_text() + "{\n")
    with pytest.raises(InputError, match="--skip-bad-rows"):
        apply_filter(prose_filter()[0], corpus, out, restart=True, **options)
    summary = apply_filter(prose_filter()[0], corpus, out, skip_bad_rows=True, **options)
    assert (summary["input"], summary["reasons"]["unreadable"]) == (42, 1)
