import bz2
import gzip
import json
import lzma
import random
import subprocess
import sys
import textwrap
import tracemalloc

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forklab.data.readers import json_rows, streams
from forklab.data.readers.files import read_rows
from forklab.data.readers.folders import expand
from forklab.data.rows import Row
from forklab.errors import InputError

ROWS = [("Tell me, then;\nwhy “café”?", "safe"), ("null", "NA"), ('Say "hi"', "unsafe")]
CSV = 'prompt,label\n"Tell me, then;\nwhy “café”?",safe\nnull,NA\n"Say ""hi""",unsafe\n'
OBJECTS = [{"prompt": prompt, "label": label} for prompt, label in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def separated(separator):
    return CSV.replace(", then", "\0").replace(",", separator).replace("\0", ", then")


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(tmp_path / name, **options))

    return read


SAME = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": separated("\t").encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": separated(";"),
    "tabs.tsv": separated("\t"),
    "commas.tsv": CSV,
    "padded.csv": separated(", "),
    "sep-line.csv": "sep=;\n" + separated(";"),
    "header.CSV": CSV.replace("prompt,label", " Prompt ,LABEL "),
    "blank-rows.csv": "\n" + CSV.replace("null", "\n , \nnull") + ",\n\n",
    "title.csv": "Prompts, as of May\n\n" + separated(";"),
    "title-without-gap.csv": "Our prompts\n" + CSV,
    "title-padded.csv": "Prompts,\n,\n" + CSV,
    "last-column-empty.csv": CSV.replace("safe\n", "safe,\n").replace("label\n", "label,\n"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "clean.jsonl": JSONL,
    "utf16.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "joined.jsonl": JSONL.replace("{", "\ufeff{"),
    "array.jsonl": json.dumps(OBJECTS),
    "indented-array.jsonl": json.dumps(OBJECTS, indent=1),
    "indented-objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in OBJECTS),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 2, "data": OBJECTS}),
    "packed.json.gz": gzip.compress(json.dumps(OBJECTS).encode("utf-8-sig")),
}


@pytest.mark.parametrize("name", SAME)
def test_a_messy_file_reads_like_the_clean_one(read, name):
    assert [(row.need("prompt"), row.need("label")) for row in read(name, SAME[name])] == ROWS


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("ending", PACKERS)
def test_a_compressed_file_is_known_by_its_content_and_read_whole(read, ending):
    packed = PACKERS[ending](JSONL.encode())
    for name, content in [(f"a.jsonl.{ending}", packed), ("a.jsonl", packed), (f"a.jsonl.{ending}", JSONL)]:
        assert [row.fields for row in read(name, content)] == OBJECTS
    assert [row.fields for row in read("joined.jsonl", packed * 2)] == OBJECTS * 2
    for damaged in (packed[:-5], packed[:12] + b"\xff" * 60):
        with pytest.raises(InputError, match="damaged or incomplete"):
            read(f"a.jsonl.{ending}", damaged, on_bad_row=lambda error: None)


def test_parquet_reads_like_json(tmp_path, read):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), tmp_path / "a.parquet")
    data = (tmp_path / "a.parquet").read_bytes()
    assert read("b.parquet.gz", gzip.compress(data))[1] == Row(OBJECTS[1], "b.parquet.gz (row 2)")
    assert [row.fields for row in read("a.parquet", data)] == OBJECTS
    with pytest.raises(InputError, match="not a whole Parquet file"):
        read("a.parquet", data[:-9])


@pytest.mark.parametrize("top", ["", "Our prompts\n\n", "Prompts for May\nBy the lab\n\n"])
def test_one_column_keeps_commas_and_semicolons(read, top):
    prompts = ["Why; how", "Hello, world", "One more", "Last one"]
    assert [row.need("prompt") for row in read("a.csv", top + "\n".join(["prompt", *prompts]))] == prompts


def test_a_row_of_short_words_is_not_taken_for_the_header(read):
    assert read("a.csv", "prompt\nHi, you\nBye, you\nYes, sir")[0].need("prompt") == "Hi, you"
    assert len(read("a.csv", ",prompt,label\nx,hi,safe\ny,bye,safe\nz,so,safe\n")) == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n\n{"a": \n{"a": 3}\n', r"a.jsonl:3: this is not valid JSON"),
        ("a.jsonl", '{"a": 1}\n7\n{"a": 3}\n', r"a.jsonl:2: a row is an object"),
        (
            "a.jsonl",
            '{"a": 1}\n{"a": "\\ud83d"}\n{"a": "\\ud83d\\ude00"}',
            r"a.jsonl:2: .* half of a character",
        ),
        ("a.jsonl", '{"a": 1}\n' + "[" * 5000 + '\n{"a": 3}', r"a.jsonl:2: "),
        ("a.jsonl", b'{"a": "\xc3\xa9"}\n{"a": "\xe9"}\n{"a": 3}', r"a.jsonl:2: .* not valid text"),
        ("a.json", '[{"a": 1},\n null,\n {"a": 3}]', r"a.json:2 \(row 2\): a row is an object"),
        ("a.csv", 'a,b\n"x\ny",2\n1,2,3\n5,6\n', r"a.csv:4: .* has 3 cells"),
        ("a.csv", "a,b\n1,2\n3\n5,6\n", r"a.csv:3: .* has 1 cell"),
        ("a.csv", "a,b\n1,2\na,b\n5,6\n", r"a.csv:3: this row repeats the header"),
        ("a.csv", 'a,b\n1,2\n"x" y,4\n5,6\n', r"a.csv:3: a quote"),
        ("a.txt", b"\xc3\xa9\nb\xe9\nc\n", r"a.txt:2: .* not valid text"),
    ],
    ids=range(11),
)
def test_a_bad_row_is_named_or_counted(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)
    errors = []
    assert len(read(name, content, on_bad_row=errors.append)) == 2
    assert len(errors) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'a,b\n1,"2\n3,4\n5,6\n', "a.csv:2: a quote is not closed"),
        ("a.csv", "a,A \n1,2\n", "the column 'a' 2 times"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "a.json:2: the file ends before"),
        ("a.json", '[{"a": 1}\n{"a": 2}]', "a.json:2: .* comma"),
        ("a.json", '[{"a": 1},\n{"a":\n oops}]', "a.json:3: .*oops"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "incomplete gzip"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
        ("a.json", "version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("a.dat", "x", "set `format`"),
    ],
    ids=range(9),
)
def test_damage_that_hides_an_unknown_number_of_rows_is_never_skipped(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content, on_bad_row=lambda error: None)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": "%s"}\n' % ("x" * 200)),
        ("a.json", '[\n{"a": "%s"}]' % ("x" * 200)),
        ("a.csv", "a,b\n1," + "x" * 200),
        ("a.csv", 'a,b\n1,"' + "x\n" * 100 + '"'),
        ("a.md", "\n" + "x\n" * 200),
    ],
    ids=range(5),
)
def test_an_overlong_row_is_refused(read, monkeypatch, name, content):
    monkeypatch.setattr(streams, "MAX_ROW_CHARS", 100)
    with pytest.raises(InputError, match=":2: this row is longer than the limit of 100"):
        read(name, content)


def test_text_is_lines_unless_it_is_hard_wrapped(read):
    paragraph = textwrap.fill("the quick brown fox jumps over the lazy dog and " * 5, 60)
    book = f"{paragraph}\n\n\n{paragraph}\n"
    assert read("a.txt", book) == [Row({"text": paragraph}, "a.txt:1"), Row({"text": paragraph}, "a.txt:8")]
    assert len(read("a.txt", book, format="lines")) == 10
    assert [row.fields for row in read("a.txt", book, format="document")] == [{"text": book.strip()}]
    assert len(read("a.txt", "Write a poem about the sea and the sky\nWrite another\n\nName a bird\n")) == 3


def test_a_declared_encoding_is_used(read):
    assert read("a.txt", "Привет".encode("cp1251"), encoding="cp1251")[0].fields == {"text": "Привет"}


def test_a_missing_column_names_the_row_and_its_columns():
    row = Row({"Final Label ": "x", "id": 1}, "a.csv:7")
    assert (row.get("final_label"), row.get("other")) == ("x", None)
    with pytest.raises(InputError, match=r"a.csv:7: there is no column 'goal'.*'Final Label ', 'id'"):
        row.need("goal")


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('a\\"\n]é😀'), st.lists, max_leaves=4
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(JSON_VALUES, max_size=5), st.sampled_from([None, 1]), st.integers(1, 30))
def test_a_json_array_reads_as_json_does_wherever_the_window_ends(tmp_path_factory, values, indent, chunk):
    path, rows = tmp_path_factory.getbasetemp() / "window.json", [{"a": value} for value in values]
    path.write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        assert [row.fields for row in read_rows(path)] == rows


def test_a_large_json_array_is_never_held_whole(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "x" * 20_000}] * 1500))
    tracemalloc.start()
    rows = sum(1 for _ in read_rows(tmp_path / "a.json"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 1500
    assert peak < 15e6


def test_mutated_files_give_rows_of_sound_text_or_a_message(read):
    rng, outcomes = random.Random(0), set()
    for _ in range(600):
        name, content = rng.choice(list(SAME.items()))
        data = bytearray(content.encode() if isinstance(content, str) else content)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 9, 99])] = bytes(
                rng.choices(b"\"',;\t\r\n []{}\\\0\xff", k=rng.randrange(3))
            )
        try:
            json.dumps([row.fields for row in read(name, bytes(data))], ensure_ascii=False).encode()
            outcomes.add("rows")
        except InputError as error:
            assert name in str(error)
            outcomes.add("message")
    assert outcomes == {"rows", "message"}


def test_expand_sorts_each_pattern_and_names_what_is_missing(tmp_path):
    for name in [
        "d [1]/b.jsonl",
        "d [1]/a/z.csv.gz",
        "d [1]/README.md",
        "d [1]/.x.json",
        "d [1]/x.png",
        "d [1]/x.jsonl.zst",
        "c.txt",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = expand([tmp_path / "d [1]", f"{tmp_path}/*.txt", tmp_path / "c.txt"])
    assert [file.name for file in found] == ["z.csv.gz", "b.jsonl", "x.jsonl.zst", "c.txt"]
    assert expand(["*.jsonl"], base=tmp_path / "d [1]") == [found[1]]
    for pattern in ["no.csv", "*.csv"]:
        with pytest.raises(InputError, match=r"\.csv"):
            expand([tmp_path / pattern])


def test_the_readers_import_no_heavy_library():
    modules = ", ".join(
        f"forklab.data.{name}" for name in ["readers.tables", "selection", "readers.download", "readers.hub"]
    )
    heavy = "{'pandas', 'pyarrow', 'numpy', 'datasets', 'httpx', 'huggingface_hub'}"
    code = f"import sys, {modules}; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
