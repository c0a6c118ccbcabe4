"""With no `sample`, a `limit`, a `holdout` and a stream's budget take rows from all over a source."""

from collections import Counter

import pytest
from scipy.stats import chisquare
from support.corpora import place, write_corpus
from support.studies import one_stage_study, write_jsonl

from forklab.data import row_groups
from forklab.data.rows import Row, stop
from forklab.data.shards import CorpusShard
from forklab.data.sources.file import FileSource
from forklab.data.sources.pinned import pin_source
from forklab.errors import InputError
from forklab.nodes.data import reader
from forklab.runner.api import plan
from forklab.store.store import Store


def selected(folder, part="train", dropped=None, path="corpus", **settings):
    source = pin_source("s", FileSource(path=path, **settings), folder, Store(folder / "store"), True)
    return list(reader.open_rows(source, part, Counter() if dropped is None else dropped))


def places(*arguments, **settings):
    return [place(row.get("text")) for row in selected(*arguments, **settings)]


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("ending", ["jsonl", "parquet", "jsonl.gz"])
def test_a_holdout_and_a_limit_come_from_all_over_and_stay_apart(tmp_path, monkeypatch, ending, large):
    monkeypatch.setattr(reader, "_ONE_PASS_BYTES", 0 if large else 10**9)
    write_corpus(tmp_path / "corpus", 4, 500, ending)
    held, trained = places(tmp_path, "eval", holdout=200), places(tmp_path, holdout=200)
    assert len(held) == 200 and sorted(held + trained) == places(tmp_path)
    cells = Counter((shard, row // 250) for shard, row in held)
    assert len(cells) == 8 and max(cells.values()) < 50
    assert places(tmp_path, "eval", holdout=200, limit=300) == held == places(tmp_path, limit=200)
    assert held + places(tmp_path, holdout=200, limit=300) == places(tmp_path, limit=300)
    assert places(tmp_path, "eval", holdout=200, sample="head") == [(0, row) for row in range(200)]


def test_a_limit_reads_little_of_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_ONE_PASS_BYTES", 0)
    write_corpus(tmp_path / "corpus", 1, 20_000)
    made, original = [], Row.__init__
    monkeypatch.setattr(Row, "__init__", lambda self, *given: made.append(original(self, *given)))
    assert len(selected(tmp_path, limit=50)) == 50 <= len(made) < 1000


def test_an_arm_with_a_stricter_where_does_not_train_on_the_held_out_rows(tmp_path):
    write_corpus(tmp_path / "corpus", 2, 100)
    held = places(tmp_path, "eval", holdout=30)
    assert not set(held) & set(places(tmp_path, holdout=30, where={"row": {"gte": 40}}))


def test_unique_keeps_the_first_copy_and_pairs_keep_their_replies(tmp_path):
    rows = [{"prompt": f"q{n}", "completion": f"r{k}", "score": k} for k in range(3) for n in range(100)]
    path = write_jsonl(tmp_path / "rated.jsonl", rows)
    firsts = selected(tmp_path, path=path, unique="prompt", limit=30)
    assert {row.get("score") for row in firsts} == {0} and max(
        int(row.get("prompt")[1:]) for row in firsts
    ) > 70
    held, trained = (
        [
            int(row.get("chosen")[0]["content"][1:])
            for row in selected(tmp_path, part, path=path, pairs="score", holdout=30)
        ]
        for part in ("eval", "train")
    )
    assert sorted(held + trained) == list(range(100)) and len(held) == 30 and max(held) > 70


def test_the_count_of_dropped_rows_is_in_proportion_to_the_sample(tmp_path):
    lines = [f'{{"text": "{n}"}}' if n % 10 else "{broken" for n in range(1, 5000)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    selected(tmp_path, dropped=(dropped := Counter()), path="a.jsonl", limit=450, skip_bad_rows=True)
    assert 30 < dropped["bad row"] < 70


def test_a_holdout_that_leaves_nothing_says_so(tmp_path):
    write_corpus(tmp_path / "corpus", 1, 5)
    with pytest.raises(InputError, match="leaves none to train on"):
        selected(tmp_path, holdout=5)
    with pytest.raises(InputError, match="only 5 rows are selected"):
        selected(tmp_path, holdout=6)


@pytest.mark.parametrize(
    ("source", "kind", "same"),
    [
        ({"path": "web.jsonl"}, "pretrain", True),
        ({"path": "web.jsonl", "limit": 5}, "pretrain", False),
        ({"path": "web.jsonl", "holdout": 5}, "pretrain", False),
        ({"generator": "village", "holdout": 5}, "pretrain", True),
        ({"hub": "a/b"}, "pretrain", False),
        ({"hub": "a/b", "unique": "text"}, "pretrain", False),
        ({"hub": "a/b"}, "sft", True),
        ({"hub": "a/b", "limit": 5}, "sft", False),
    ],
)
def test_the_default_has_the_key_of_the_head_only_where_it_has_its_rows(
    tmp_path, monkeypatch, source, kind, same
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    stage = {"kind": kind, "data": "s", "steps": 1, "seq_len" if kind == "pretrain" else "max_len": 16}
    studies = (
        one_stage_study(tmp_path, stage, data={"s": source | more}) for more in ({}, {"sample": "head"})
    )
    default, head = (set(plan(study, store=tmp_path / "store").stages) for study in studies)
    assert (default == head) == same


class Shard(CorpusShard):
    def __init__(self, number, groups, rows=3):
        self.number, self.groups, self.rows, self.size = number, groups, rows, 1000 * groups

    def num_groups(self):
        return self.groups

    def group(self, number, on_bad_row):
        return (Row({"at": (self.number, number, row)}, "") for row in range(self.rows))


def drawn(shards, seed, pieces=None):
    draw = row_groups.stream_pieces(shards, (seed,))
    return [row.fields["at"] for number in range(len(draw))[:pieces] for row in draw.rows(number, stop)]


@pytest.mark.parametrize("shuffled_bytes", [10**6, 3000, 400])
@pytest.mark.parametrize("groups", [[1], [1] * 30, [100], [50, 3, 1, 0, 27], [1, 1, 1]])
def test_the_pieces_of_a_stream_hold_each_row_once(monkeypatch, groups, shuffled_bytes):
    monkeypatch.setattr(row_groups, "_SHUFFLED_BYTES", shuffled_bytes)
    monkeypatch.setattr(row_groups, "_OPENING_ROWS", 2)
    shards = [Shard(number, count) for number, count in enumerate(groups)]
    everything = [
        (n, group, row) for n, count in enumerate(groups) for group in range(count) for row in range(3)
    ]
    assert sorted(drawn(shards, 0)) == everything


@pytest.mark.parametrize("pieces", [1, 20])
def test_every_row_group_has_the_same_chance_whatever_the_size_of_its_file(pieces):
    shards = [Shard(number, count, rows=1) for number, count in enumerate([120, 70, 9, 2, 1, 1])]
    counts = Counter(shard for seed in range(300) for shard, _, _ in drawn(shards, seed, pieces))
    share = counts.total() / sum(shard.groups for shard in shards)
    assert chisquare([counts[s.number] for s in shards], [share * s.groups for s in shards]).pvalue > 0.01


def test_one_sorted_file_that_is_too_large_to_shuffle_is_not_read_from_its_head(monkeypatch):
    monkeypatch.setattr(row_groups, "_SHUFFLED_BYTES", 100)
    first = [row for _, _, row in drawn([Shard(0, 1, rows=1000)], 0, 1)]
    assert len(first) < 110 and len({row // 100 for row in first[:60]}) == 10
