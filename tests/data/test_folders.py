import bz2
import gzip
import json
import lzma

import datasets
import pyarrow
import pyarrow.feather
import pytest

from forklab.cli import main
from forklab.data.readers.files import read_all
from forklab.data.readers.folders import expand
from forklab.data.sources.file import locate
from forklab.errors import InputError

PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def rows(folder):
    return [row.fields for row in read_all(folder)]


def numbered(name, count=6):
    return datasets.Dataset.from_dict({"text": [f"{name} {n}" for n in range(count)]})


def test_a_saved_data_set_is_read_as_the_library_reads_it(tmp_path, caplog):
    numbered("old").save_to_disk(tmp_path, num_shards=2)
    numbered("new", 700).shuffle(seed=0).save_to_disk(tmp_path, num_shards=3)
    state = json.loads((tmp_path / "state.json").read_text())
    (tmp_path / "state.json").write_text(json.dumps(state | {"_data_files": state["_data_files"][::-1]}))
    assert rows(tmp_path) == list(datasets.load_from_disk(tmp_path))
    (notice,) = caplog.messages
    assert "'data-00000-of-00002.arrow', 'data-00001-of-00002.arrow' (not listed" in notice


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this version has no such feature")
def test_values_that_were_saved_as_json_come_back_as_values(tmp_path):
    chats = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "weight": 0}]}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    datasets.Dataset.from_list(chats, features).save_to_disk(tmp_path)
    assert rows(tmp_path) == chats


def test_splits_are_never_joined(tmp_path, caplog):
    def saved(*splits):
        folder = tmp_path / "-".join(splits)
        datasets.DatasetDict({name: numbered(name, 1) for name in splits}).save_to_disk(folder)
        return folder

    assert rows(saved("sft")) == [{"text": "sft 0"}]
    assert rows(saved("test", "train") / "test") == [{"text": "test 0"}]
    assert not caplog.messages
    assert rows(tmp_path / "test-train") == [{"text": "train 0"}]
    assert "'test/' (only the split 'train' is read" in caplog.text
    with pytest.raises(InputError, match=r"splits dev, test\. Name the folder of one"):
        rows(saved("dev", "test"))


def test_a_missing_or_cut_shard_is_named(tmp_path):
    numbered("a", 100).save_to_disk(tmp_path, num_shards=2)
    shard = tmp_path / "data-00001-of-00002.arrow"
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{shard.name} is not a whole Arrow file"):
        rows(tmp_path)
    shard.unlink()
    with pytest.raises(InputError, match=f"{shard.name}, which is missing"):
        rows(tmp_path)


def test_arrow_files_are_read_without_a_list_of_shards(tmp_path):
    numbered("a", 1).save_to_disk(tmp_path)
    (tmp_path / "state.json").unlink()
    for name in ("feather.arrow", "cache-0123.arrow"):
        pyarrow.feather.write_feather(pyarrow.table({"text": [name]}), tmp_path / name)
    assert rows(tmp_path) == [{"text": "a 0"}, {"text": "feather.arrow"}]


def test_every_compression_is_read_and_a_copy_only_once(tmp_path, caplog):
    for ending, pack in PACKERS.items():
        (tmp_path / f"a.jsonl{ending}").write_bytes(pack(json.dumps({"text": ending}).encode()))
    (tmp_path / "b.txt").write_text("once")
    (tmp_path / "b.txt.zst").write_bytes(PACKERS[".zst"](b"once"))
    assert [row["text"] for row in rows(tmp_path)] == [*sorted(PACKERS), "once"]
    assert "'b.txt.zst' (a compressed copy" in caplog.text


def test_every_file_is_read_or_named(tmp_path, caplog):
    others = ["b.jsonl.lz4", "sub/c", "sub/d.xlsx", "_e.jsonl", ".f.jsonl", "README.md"]
    (tmp_path / "sub").mkdir()
    for name in ["a.jsonl", "named.dat", *others]:
        (tmp_path / name).touch()
    assert [file.name for file in expand([tmp_path, tmp_path / "named.dat"])] == ["a.jsonl", "named.dat"]
    assert [name for name in others if f"'{name}'" not in caplog.text] == []
    assert "named.dat" not in caplog.text


def test_decontaminate_searches_all_shards_for_the_items_of_a_saved_data_set(tmp_path, capsys):
    item = "Which river flows through the old town of Prague?"
    datasets.Dataset.from_dict({"prompt": [item]}).save_to_disk(tmp_path / "items")
    (tmp_path / "corpus").mkdir()
    for ending, text in ((".gz", "Nothing to see here."), (".zst", item)):
        (tmp_path / f"corpus/part.txt{ending}").write_bytes(PACKERS[ending](text.encode()))
    with pytest.raises(SystemExit):
        main(["decontaminate", str(tmp_path / "items"), str(tmp_path / "corpus"), "--json"])
    assert json.loads(capsys.readouterr().out)["counts"]["exact"] == 1


def source_files(folder, names, pattern="set"):
    for name in names.split():
        (folder / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "set" / name).write_text("{}")
    found = locate(pattern.split(), folder, store=None, fetch=False)
    return " ".join(str(file.relative_to(folder / "set")) for file in found)


@pytest.mark.parametrize("pattern", ["set", "set/**/*.*"])
@pytest.mark.parametrize(
    ("read", "others"),
    [
        ("train.jsonl", "test.jsonl dev.jsonl"),
        ("extra.csv train.csv", "validation.csv test_hard.csv"),
        ("gsm8k_train.jsonl", "gsm8k_test.jsonl"),
        ("TrainSet.json", "TestSet.json"),
        (
            "data/train-00000-of-00002-a1.parquet data/train-00001-of-00002-b2.parquet",
            "data/test-00000-of-00001-c.parquet",
        ),
        ("c4-train.00000-of-01024.json.gz", "c4-validation.00000-of-00008.json.gz"),
        ("train/a.txt train/b.txt", "val/a.txt"),
        ("latest.txt the-test.txt training-dogs.txt", ""),
        ("a/test.jsonl b/test.jsonl", ""),
        ("test.jsonl test_hard.jsonl", ""),
        ("dev/notes.md guide.md", ""),
    ],
)
def test_a_source_reads_only_the_training_split_of_a_folder_or_glob(tmp_path, caplog, read, others, pattern):
    assert source_files(tmp_path, f"{read} {others}", pattern) == read
    assert all(name.removeprefix("data/") in caplog.text for name in others.split()) and bool(others) == bool(
        caplog.messages
    )


@pytest.mark.parametrize("names", ["data.jsonl test.jsonl", "dev/law.csv test/law.csv"])
def test_splits_without_a_training_split_are_joined_only_if_they_are_listed(tmp_path, names):
    with pytest.raises(InputError, match="would join splits"):
        source_files(tmp_path, names)
    assert source_files(tmp_path, names, " ".join(f"set/{name}" for name in names.split())) == names
