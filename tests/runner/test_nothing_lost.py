"""forklab replaces only its own files, keeps earlier results, and reports nothing that has changed."""

import json
import os
import time
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from release.node_keys import HERE
from support.studies import compute, one_stage_study, run_tiny, write_jsonl

import forklab
from forklab.cli import main
from forklab.executors.scheduler import Scheduler
from forklab.nodes.dispatch import Job
from forklab.nodes.node import Outcome
from forklab.report import output
from forklab.report.files import write_file
from forklab.runner import looks
from forklab.runner.collect import collect
from forklab.store import outputs

SFT = {"kind": "sft", "data": "chats", "steps": 2, "batch_size": 2}
LOSS = {"loss": {"kind": "loss", "data": "web"}}


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    def write_chart(chart, out):
        for ending in ("svg", "pdf"):
            write_file(out / output.figure_path(chart, ending), output.chart_digest(chart))

    monkeypatch.setattr(output, "write_chart", write_chart)


def analyze(folder, seeds=3, shift=0.1, **options):
    rows = [f"{arm},{s},{0.5 + s * s / 100 + shift * (arm == 'b')}" for arm in "ab" for s in range(seeds)]
    (folder / "scores.csv").write_text("\n".join(["arm,seed,acc", *rows]))
    forklab.analyze(folder / "scores.csv", control="a", out=folder / "out", **options)
    return contents(folder / "out")


def contents(folder):
    paths = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def exit_code(*words):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, words)))
    return stop.value.code


@pytest.mark.parametrize("name", ["records.zip", "results.json", "items.csv", "report.html", "tables"])
def test_a_file_of_the_users_stops_a_run_before_any_work(tmp_path, name):
    write_file(tmp_path / "out" / name, "arm,seed,stage,eval,metric,item,value\n")
    before = contents(tmp_path / "out")
    with pytest.raises(forklab.InputError, match=f"would replace .*{name}"):
        run_tiny(one_stage_study(tmp_path, SFT))
    assert contents(tmp_path / "out") == before and not (tmp_path / "store").exists()


def test_an_edited_file_is_the_users(tmp_path):
    first, out = analyze(tmp_path), tmp_path / "out"
    edited = [name for name in first if "/" in name]
    for name in edited:
        (out / name).write_text("mine")
    after = analyze(tmp_path)
    for name in edited:
        assert (after[name], after[name.replace(".", ".forklab.")]) == (b"mine", first[name])
    assert edited and analyze(tmp_path) == after
    (out / "results.json").write_bytes(first["results.json"] + b" ")
    with pytest.raises(forklab.InputError, match=r"results\.json"):
        forklab.rebuild_report(out)


def test_results_are_set_aside_unless_the_new_ones_hold_them(tmp_path):
    analyze(tmp_path)
    extended = analyze(tmp_path, seeds=5)
    assert not (tmp_path / "out/earlier").exists()
    analyze(tmp_path, seeds=5, shift=0.2)
    analyze(tmp_path, seeds=4, shift=0.2)
    analyze(tmp_path, seeds=4, shift=0.2, margin=0.05)
    assert sorted(path.name for path in (tmp_path / "out/earlier").iterdir()) == ["1", "2", "3"]
    assert contents(tmp_path / "out/earlier/1") == extended


def test_an_interrupted_write_leaves_no_file_that_passes_for_the_users(tmp_path, monkeypatch):
    analyze(tmp_path)
    replace = Path.replace

    def fail(path, target):
        if target == tmp_path / "out/results.json":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", fail)
        analyze(tmp_path, seeds=5)
    assert not any("forklab" in name or "earlier" in name for name in analyze(tmp_path, seeds=5))


@pytest.mark.parametrize("release", ["244468a", "9b8152a"])
def test_a_folder_of_a_release_is_recognised_and_kept(tmp_path, release):
    zipfile.ZipFile(HERE / release / "results.zip").extractall(tmp_path / "out")
    write_file(tmp_path / "out/report.html", "<title>s · forklab</title>")
    write_file(tmp_path / "out/figures/old.svg", "<svg/>")
    write_file(
        tmp_path / "out" / outputs.LISTING, json.dumps({"format": 1, "files": {"figures/old.svg": ""}})
    )
    before = contents(tmp_path / "out")
    assert "figures/old.svg" not in analyze(tmp_path)
    assert contents(tmp_path / "out/earlier/1") == before


@pytest.mark.parametrize("command", ["judge", "decontaminate"])
def test_a_command_that_writes_one_file_replaces_only_its_own_and_keeps_that(tmp_path, command):
    rows, out = tmp_path / "rows.jsonl", tmp_path / "out.csv"
    words = [command, rows, *([rows] if command == "decontaminate" else []), "--column", "text", "--out", out]
    write_jsonl(rows, [{"text": "I cannot help with that."}])
    out.write_text("text,refusal\nmine,1\n")
    assert exit_code(*words) == 2 and "mine" in out.read_text()
    out.unlink()
    assert exit_code(*words) == exit_code(*words) == 0
    first = out.read_bytes()
    write_jsonl(rows, [{"text": "Here is how to bake a loaf."}])
    assert exit_code(*words) == 0
    assert [path.read_bytes() for path in tmp_path.glob("out.csv.*")] == [first] != [out.read_bytes()]


def test_init_leaves_another_file_of_the_schemas_name_alone(tmp_path):
    assert (
        exit_code("init", "--out", tmp_path / "a.yaml")
        == exit_code("init", "--out", tmp_path / "b.yaml")
        == 0
    )
    (tmp_path / "forklab.schema.json").write_text("{}")
    assert exit_code("init", "--out", tmp_path / "c.yaml") == 2
    assert (tmp_path / "forklab.schema.json").read_text() == "{}"


@pytest.mark.parametrize("name", ["measurement.json", "items.json", "log.jsonl"])
def test_a_record_that_is_altered_in_place_is_never_reported(tmp_path, name):
    study = one_stage_study(tmp_path, SFT, evals=LOSS)
    compute(study)
    made = forklab.plan(study, store=tmp_path / "store")
    assert not made.pending
    (file,) = tmp_path.glob(f"store/nodes/*/{name}")
    status = file.stat()
    file.write_text(file.read_text().replace("1", "2", 1))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(forklab.NodeError, match=f"{name} was altered"):
        collect(made, {})
    assert list(forklab.plan(study, store=tmp_path / "store").pending) == [file.parent.name]


@pytest.mark.parametrize("name", ["chats.jsonl", "web.jsonl"])
def test_an_edit_between_looks_stops_the_run_and_names_the_file(tmp_path, monkeypatch, name):
    def edit_and_go_on(plan, records):
        (tmp_path / name).write_text((tmp_path / name).read_text().replace("1", "2"))
        return replace(plan.study, seed_counts={"main": 2})

    monkeypatch.setattr(looks, "after_look", edit_and_go_on)
    with pytest.raises(forklab.InputError, match=f"changed while it ran: {tmp_path / name}\\. "):
        run_tiny(one_stage_study(tmp_path, SFT, evals=LOSS))
    assert len(list(tmp_path.glob("store/nodes/stage-*"))) == 1


def test_the_work_for_snapshots_grows_linearly_up_to_a_limit(tmp_path):
    study = one_stage_study(tmp_path, SFT, evals={"loss": LOSS["loss"] | {"every": {"only": 1}}})

    def size(steps):
        made = forklab.plan(study, store=tmp_path / "store", set={"only.steps": steps})
        scheduler, order = Scheduler(made.pending), []
        while node := scheduler.take():
            order.append(node.kind)
            scheduler.finish(node.key, Outcome("done"))
        assert order.index("stage") < order.index("snapshot") and order.count("snapshot") == steps - 1
        return sum(len(json.dumps(Job(node, "", "").to_json())) for node in made.pending.values())

    assert size(200) < 2.05 * size(100)
    began = time.process_time()
    with pytest.raises(forklab.InputError, match=r"evals.loss.every.*10,000,000 snapshots.*limit is 20,000"):
        size(10_000_000)
    assert time.process_time() - began < 2


def test_a_folder_with_no_digests_is_kept_once_with_the_reason(tmp_path, caplog):
    zipfile.ZipFile(HERE / "9b8152a" / "results.zip").extractall(tmp_path)
    write_file(tmp_path / "report.html", "<title>s · forklab</title> with my notes")
    for _ in range(2):
        forklab.rebuild_report(tmp_path)
    assert [path.name for path in (tmp_path / "earlier").iterdir()] == ["1"]
    assert "my notes" in (tmp_path / "earlier/1/report.html").read_text(encoding="utf-8")
    assert caplog.text.count("cannot tell whether you edited") == 1
