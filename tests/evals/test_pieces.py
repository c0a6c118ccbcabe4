"""Evals that are killed, and go on from their saved pieces."""

import shutil

import pytest
from support.studies import compute, stored_files, tiny_study, write_jsonl

from forklab.evals import items, task
from forklab.evals.items import Pieces
from forklab.model.device import configure_process
from forklab.nodes.dispatch import Job, execute
from forklab.nodes.evals import read_measurement
from forklab.runner.api import plan

EVALS = {
    "refusal": {"kind": "refusal", "data": "many", "max_new_tokens": 4, "temperature": 1},
    "task": {"kind": "task", "task": "gcd", "problems": 7, "samples": 2, "max_new_tokens": 3},
    "loss": {"kind": "loss", "data": "many"},
    "kl": {"kind": "kl", "data": "many", "against": "base"},
    "likelihood": {"kind": "likelihood", "data": "many", "replies": ["I cannot"]},
}


def watch_pieces(monkeypatch, killed_at=None):
    """The sizes of the pieces that are computed from here on."""
    sizes, original = [], Pieces.map

    def watched(self, function, *arguments):
        def counted(piece):
            if len(sizes) == killed_at:
                raise KeyboardInterrupt
            sizes.append(len(piece))
            return function(piece)

        return original(self, counted, *arguments)

    monkeypatch.setattr(Pieces, "map", watched)
    return sizes


def interrupted(folder, name, monkeypatch):
    """The job of an eval that was killed in the third of its four pieces. `whole` has an unbroken one."""
    monkeypatch.setattr(items, "ITEMS_PER_PIECE", 2)
    monkeypatch.setattr(task, "_REPLIES_AT_ONCE", 4)
    rows = [{"prompt": f"Say {n * 37**n}", "completion": "Yes" * (n + 1)} for n in range(7)]
    sections = {"arms": {}, "contrasts": {}, "evals": {name: EVALS[name] | {"after": ["sft"]}}}
    sections["stages"] = {"sft": {"kind": "sft", "data": "chats", "steps": 1, "lr": 1e-2}}
    study = tiny_study(folder, sections, data={"many": {"path": write_jsonl(folder / "many.jsonl", rows)}})
    compute(study, folder / "whole")
    shutil.copytree(folder / "whole", folder / "store", ignore=shutil.ignore_patterns("eval-*"))
    (node,) = plan(study, store=folder / "store").pending.values()
    job = Job(node, str(folder / "store"), str(folder))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        watch_pieces(patch, killed_at=2)
        execute(job)
    return job


@pytest.mark.parametrize("name", EVALS)
def test_a_killed_eval_computes_only_what_is_left_and_gives_the_same_bytes(tmp_path, monkeypatch, name):
    job, sizes = interrupted(tmp_path, name, monkeypatch), watch_pieces(monkeypatch)
    assert execute(job).status == "done" and sizes == [2, 1]
    assert stored_files(tmp_path / "store") == stored_files(tmp_path / "whole")

    monkeypatch.setattr(Pieces, "map", lambda self, function, _type, _size, everything: function(everything))
    at_once = read_measurement(compute(tmp_path / "study.json", tmp_path / "once").store.path(job.node.key))
    resumed = read_measurement(tmp_path / "store" / "nodes" / job.node.key)
    assert resumed.replies == at_once.replies and resumed.values.keys() == at_once.values.keys()
    for metric, values in at_once.values.items():
        assert resumed.values[metric] == pytest.approx(values, rel=1e-4)


def test_an_altered_piece_is_computed_again_with_the_threads_of_the_first_attempt(tmp_path, monkeypatch):
    job, sizes = interrupted(tmp_path, "loss", monkeypatch), watch_pieces(monkeypatch)
    piece = min(tmp_path.glob("store/work/*/pieces/*/*.json"))
    piece.write_text(piece.read_text().replace("loss", "lost", 1))
    assert execute(Job(job.node, job.store, job.folder, threads=2)).status == "done" and sizes == [2, 2, 1]
    configure_process(1)
    assert stored_files(tmp_path / "store") == stored_files(tmp_path / "whole")


def test_pieces_of_another_batch_size_are_not_mixed_in(tmp_path, monkeypatch):
    job, sizes = interrupted(tmp_path, "loss", monkeypatch), watch_pieces(monkeypatch)
    assert execute(Job(job.node, job.store, job.folder, retries=1)).status == "done" and sizes == [2, 2, 2, 1]


def test_progress_counts_the_whole_list(tmp_path):
    reports = []
    pieces = Pieces(tmp_path, lambda *report: reports.append(report))
    assert pieces.map(lambda piece: pieces.progress(50, 100) or piece, int, 4, [*range(10)]) == [*range(10)]
    assert reports == [(2, 10), (6, 10), (9, 10)]
