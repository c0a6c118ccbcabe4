"""Data nodes that are split into parts, against the same nodes computed in one go."""

import os
import subprocess

import pytest
from support.corpora import data_key, documents, prepare, write_corpus, write_shard
from support.filters import prose, prose_filter
from support.studies import command, run_tiny, stored_files, tiny_study, write_jsonl

from forklab.data import shards, token_rows
from forklab.errors import InputError
from forklab.nodes.data import tokens
from forklab.planning import data_graph
from forklab.runner.api import plan

WINDOW = {"kind": "pretrain", "data": "corpus", "tokens": 30_000, "seq_len": 100, "batch_size": 300}


@pytest.fixture
def split(monkeypatch):
    def shrink():
        for module in (shards, data_graph):
            monkeypatch.setattr(module, "ORDERED_PIECE_BYTES", 3000)
        monkeypatch.setattr(data_graph, "PART_BYTES", 15_000)
        monkeypatch.setattr(data_graph, "PART_TOKENS", 7000)

    monkeypatch.setattr(shards, "_BLOCKS_PER_PIECE", 8)
    return shrink


def study_of(folder, stage=WINDOW, changes=None, **source):
    empty = {"stages": {"only": stage}, "arms": {}, "evals": {}, "contrasts": {}}
    data = {"corpus": {"path": "corpus", **source}, "items": {"path": "web.jsonl"}}
    return tiny_study(folder, empty, base={"tokenizer": {"data": "web"}}, data=data, **changes or {})


def whole_nodes(made):
    """The results and files of all but the parts."""
    stored = {key: made.store.manifest(key) for key, node in made.nodes.items() if not node.spec.is_part}
    found = {
        key: (m.result, {name: f["sha256"] for name, f in m.files.items()}) for key, m in stored.items() if m
    }
    for match in (match for result, _ in found.values() for match in result.get("found", ())):
        if isinstance(match, dict):
            del match["origin"]  # A piece names a row by its byte.
    return found


def assert_parts_change_nothing(study, split, **options):
    expected = whole_nodes(prepare(study, study.parent / "whole", **options))
    split()
    made = prepare(study, **options)
    assert len(made.nodes[data_key(made, "only", "corpus")].parts) > 2
    assert whole_nodes(made) == expected
    return made


@pytest.mark.parametrize("sample", [None, "per_seed"])
def test_tokenizing_and_searching_in_parts_gives_the_same_nodes(tmp_path, split, sample):
    for ending in ("jsonl", "parquet", "jsonl.gz"):
        write_corpus(tmp_path / "corpus", 2, 150, ending)  # The same rows thrice, so held ones have copies.
    with (tmp_path / "corpus" / "001.jsonl").open("a") as file:
        file.write("{broken\n")
    items = [{"text": row["text"]} for row in documents(1, 40)] + [{"text": "no corpus has these few words"}]
    evals = {name: {"kind": "loss", "data": name, "after": "only"} for name in ("items", "corpus")}
    changes = {"decontaminate": True, "evals": evals}
    selection = {
        "holdout": 5,
        "skip_bad_rows": True,
        "where_not": {"row": {"gt": 140}},
        "template": "{text}!",
    }
    study = study_of(tmp_path, changes=changes, sample=sample, **selection)
    made = assert_parts_change_nothing(
        study, split, set={"data.items.path": write_jsonl(tmp_path / "i.jsonl", items)}
    )
    assert {"tokens", "overlappart"} <= {node.kind for node in made.nodes.values()}
    assert len(made.store.manifest(made.evals.overlaps[0]).result["found"]) > 10
    if not sample:
        dropped = made.store.manifest(data_key(made, "only", "corpus")).result["dropped"]
        assert dropped == {"bad row": 1, "duplicate of a held-out row": 10}


@pytest.mark.parametrize("sample", [None, "once"])
def test_filtering_in_parts_keeps_and_counts_the_same_rows(tmp_path, split, sample):
    (tmp_path / "corpus").mkdir()
    write_shard(
        tmp_path / "corpus" / "a.jsonl", [{"text": d.text, "in_scope": d.in_scope} for d in prose(2000, 5)]
    )
    made = assert_parts_change_nothing(
        study_of(tmp_path, sample=sample, filter=str(prose_filter()[0])), split
    )
    counts = made.store.manifest(data_key(made, "only", "corpus")).result["filtered"]
    assert len(counts) == 2 and any(len(outcomes) > 1 for outcomes in counts.values())
    assert made.store.manifest(data_key(made, "only", "corpus")).result["unlike_labels"] == []


def test_only_some_pieces_are_compared_with_the_labels_and_they_span_the_corpus(tmp_path, split, monkeypatch):
    (tmp_path / "corpus").mkdir()
    texts = [d.text if number < 400 else d.text[:20] for number, d in enumerate(prose(1600, 5))]
    write_shard(tmp_path / "corpus" / "a.jsonl", [{"text": text} for text in texts])
    monkeypatch.setattr("forklab.nodes.data.reader._PROFILED_PIECES", 4)
    written = []
    add = token_rows.Journal.add
    monkeypatch.setattr(
        token_rows.Journal, "add", lambda self, piece: [written.append(piece), add(self, piece)]
    )
    split()
    made = prepare(study_of(tmp_path, filter=str(prose_filter()[0])))
    assert len({piece.number for piece in written if piece.profile}) == 4 < len(written) / 4
    assert "length" in str(made.store.manifest(data_key(made, "only", "corpus")).result["unlike_labels"])


def test_pairs_keep_their_masks_across_parts(tmp_path, split):
    (tmp_path / "corpus").mkdir()
    rows = [{"prompt": row["text"], "chosen": "Yes", "rejected": "No"} for row in documents(0, 400)]
    write_shard(tmp_path / "corpus" / "a.jsonl", rows)
    assert_parts_change_nothing(study_of(tmp_path, {"kind": "dpo", "data": "corpus", "steps": 1}), split)


@pytest.mark.parametrize("sample", [None, "once"])
def test_pieces_and_parts_may_be_left_with_no_row(tmp_path, split, sample):
    (tmp_path / "corpus").mkdir()
    write_shard(tmp_path / "corpus" / "a.jsonl", [*documents(0, 20), *[{"text": "x" * 90}] * 700])
    changes = {"decontaminate": True, "evals": {"loss": {"kind": "loss", "data": "items", "after": "only"}}}
    study = study_of(tmp_path, changes=changes, sample=sample, where={"row": [1, 2]})
    made = assert_parts_change_nothing(study, split)
    assert made.store.manifest(data_key(made, "only", "corpus")).result["rows"] == 2


def test_the_join_makes_up_for_parts_that_stop_short(tmp_path, split, monkeypatch):
    write_corpus(tmp_path / "corpus", 4, 300)
    monkeypatch.setattr(data_graph, "_MARGIN", 0.3)
    assert_parts_change_nothing(study_of(tmp_path, sample="once"), split)


@pytest.mark.parametrize("touched", [False, True])
def test_an_interrupted_node_goes_on_from_its_last_piece(tmp_path, split, monkeypatch, touched):
    write_corpus(tmp_path / "corpus", 1, 200)
    expected = whole_nodes(prepare(study := study_of(tmp_path), tmp_path / "whole"))
    split()
    monkeypatch.setattr(data_graph, "PART_BYTES", 10**9)
    monkeypatch.setattr(token_rows, "_SECONDS_BETWEEN_SAVES", 0)
    written = []

    def write(self, number, left, original=tokens._PieceWriter.write):
        piece = original(self, number, left)
        written.append(number)
        if written == [0, 1, 2, 3]:  # Its rows are on disk, and no line vouches for them.
            raise KeyboardInterrupt
        return piece

    monkeypatch.setattr(tokens._PieceWriter, "write", write)
    with pytest.raises(KeyboardInterrupt):
        prepare(study)
    with next(tmp_path.glob("store/work/data-*/pieces/pieces.jsonl")).open("a") as file:
        file.write('{"number": 3, "sta')
    if touched:
        os.utime(tmp_path / "corpus" / "000.jsonl", ns=(0, 0))
    assert whole_nodes(prepare(study)) == expected
    assert written[4] == (0 if touched else 3)


@pytest.mark.parametrize("sample", [None, "once"])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, r"data.corpus: .*a.jsonl:701: a row is an object"),
        ({"where": {"rwo": 1}}, "no column 'rwo'"),
        ({"where_not": {"rwo": 1}}, "no column 'rwo'"),
        ({"where": {"row": -1}, "skip_bad_rows": True}, "none of 800 rows passes"),
    ],
)
def test_bad_input_in_a_part_is_named_as_in_the_whole(tmp_path, split, sample, source, message):
    (tmp_path / "corpus").mkdir()
    write_shard(tmp_path / "corpus" / "a.jsonl", [*documents(0, 700), 7, *documents(1, 100)])
    split()
    with pytest.raises(InputError, match=message):
        run_tiny(study_of(tmp_path, WINDOW | {"tokens": 10**5}, sample=sample, **source))


def test_parts_are_deleted_once_joined_and_not_computed_again(tmp_path, split):
    write_corpus(tmp_path / "corpus", 2, 300)
    split()
    run_tiny(study := study_of(tmp_path, WINDOW | {"tokens": 100}))
    made = plan(study, store=tmp_path / "store")
    assert made.nodes[data_key(made, "only", "corpus")].parts and not made.pending
    assert not list(tmp_path.glob("store/nodes/tokens-*"))


@pytest.mark.slow
@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="run it under scripts/slurm-loopback.sh")
def test_parts_run_as_slurm_jobs_before_any_training(tmp_path, monkeypatch):
    write_corpus(tmp_path / "corpus", 2, 300)
    changes = {"resources": {"minutes": 30}, "data_resources": {"minutes": 11}}
    study = study_of(tmp_path, WINDOW | {"tokens": 100}, changes, sample="once")
    subprocess.run(command(study, "--store", str(tmp_path / "whole")), check=True)
    monkeypatch.setattr(data_graph, "PART_TOKENS", 50)  # The plan alone reads it, and not the jobs.
    run_tiny(study, executor="slurm")
    scripts = {path.parent.name: path.read_text() for path in tmp_path.glob("store/slurm/*/*_submission.sh")}
    assert sorted((name.split("-")[1], "--time=11" in text) for name, text in scripts.items()) == [
        *[("data", True)] * 3,
        ("train", False),
    ]
    assert stored_files(tmp_path / "store") == stored_files(tmp_path / "whole")
