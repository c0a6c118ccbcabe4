"""Pieces against reading the files from start to end."""

import random
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from scipy.stats import chisquare
from support.corpora import documents, place, write_corpus, write_shard

from forklab.data.row_groups import stream_pieces
from forklab.data.rows import stop
from forklab.data.shards import DrawnPieces, OrderedPieces
from forklab.data.sources.file import FileSource
from forklab.data.sources.hub import HubSource
from forklab.errors import InputError

ENDINGS = ["jsonl", "jsonl.gz", "parquet", "csv", "txt", "json"]


def opened(folder):
    source, files = FileSource(path=[str(folder)]), [str(path) for path in sorted(Path(folder).iterdir())]
    return source.shards(files), source.read(files, stop)


def texts(cut, on_bad_row=stop):
    return (row.fields["text"] for number in range(len(cut)) for row in cut.rows(number, on_bad_row))


@pytest.fixture
def small_slices(monkeypatch):
    """A small corpus then has slices, whole blocks and the rests of blocks, as a large one has."""
    monkeypatch.setattr("forklab.data.shards._FIRST_BYTES", 64)
    monkeypatch.setattr("forklab.data.shards.ORDERED_PIECE_BYTES", 777)


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_pieces_hold_every_row_once(tmp_path, ending, small_slices):
    write_corpus(tmp_path, 3, 90, ending)
    write_shard(tmp_path / f"009.{ending}", documents(9, 3, words=900))  # These rows span many blocks.
    shards, rows = opened(tmp_path)
    expected = [row.fields["text"] for row in rows]
    assert list(texts(OrderedPieces(shards))) == expected
    drawn = list(texts(DrawnPieces(shards, (0,))))
    assert drawn != expected and sorted(drawn) == sorted(expected)


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz"])
def test_a_bad_row_is_met_once(tmp_path, ending, small_slices):
    write_shard(tmp_path / f"a.{ending}", [*documents(0, 200), 7, *documents(1, 200)])
    errors = []
    assert len(list(texts(DrawnPieces(opened(tmp_path)[0], (0,)), errors.append))) == 400
    assert len(errors) == 1


@pytest.mark.parametrize("ending", ["jsonl", "jsonl.gz"])
def test_a_row_is_drawn_no_more_often_for_its_length_its_place_or_its_shard(tmp_path, ending, small_slices):
    for shard, (count, words) in enumerate([(600, 3), (60, 60), (30, 3), (210, 20)]):
        write_shard(tmp_path / f"{shard}.{ending}", documents(shard, count, words))
    shards, rows = opened(tmp_path)
    kind = lambda text: (place(text)[0], place(text)[1] < 15)  # noqa: E731
    everything = Counter(kind(row.fields["text"]) for row in rows)
    # Neighbours are drawn together, so few rows of each draw are counted, to keep the counts independent.
    found, luck = Counter(), random.Random(0)
    for seed in range(300 if ending == "jsonl" else 120):
        piece = [row.fields["text"] for row in DrawnPieces(shards, (seed,)).rows(0, stop)]
        found.update(kind(text) for text in piece if luck.random() < 0.15)
    expected = [found.total() * count / 900 for count in everything.values()]
    assert chisquare([found[name] for name in everything], expected).pvalue > 0.001


def test_a_small_sample_comes_from_all_over_and_reads_little(tmp_path):
    write_corpus(tmp_path, 100, 200)
    shards = opened(tmp_path)[0]
    cut = DrawnPieces(shards, (0,))
    found = [place(text) for text in islice(texts(cut), 400)]
    assert len({shard for shard, _ in found}) > 20 and len({row // 50 for _, row in found}) == 4
    assert len(list(cut.rows(0, stop))) < 1000


def test_a_folder_laid_out_like_a_hub_set_is_drawn_by_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    write_corpus(tmp_path / "set" / "train", 3, 20, "parquet")
    source = HubSource(hub=str(tmp_path / "set"), sample="once")
    shards, expected = source.shards(()), [row.fields["text"] for row in source.read((), stop)]
    assert [shard.num_groups() for shard in shards] == [3, 3, 3]
    assert list(texts(OrderedPieces(shards))) == expected
    assert sorted(texts(stream_pieces(shards, (0,)))) == sorted(expected)
    assert (
        list(texts(OrderedPieces(source.model_copy(update={"split": "train+train"}).shards(()))))
        == expected * 2
    )
    with pytest.raises(InputError, match="Bad split"):
        source.model_copy(update={"split": "train[:5]"}).shards(())
