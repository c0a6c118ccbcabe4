"""Token arrays and rows of ids, against the text that they were made from and against a plain loop."""

import json
import os
import struct
from itertools import chain

import numpy as np
import pytest
from support.models import tiny_renderer
from support.studies import compute, one_stage_study, run_tiny, weights, write_jsonl

import forklab
from forklab.data.layouts.ids import holds_ids, ids_as_chat, ids_as_document
from forklab.data.pretokenized import arrays
from forklab.data.pretokenized.arrays import ArrayRows, index_arrays, tokenized_rows
from forklab.data.rows import Row
from forklab.data.sources.tokens import TokenArraySource
from forklab.errors import InputError
from forklab.planning.estimate import study_cost
from forklab.runner.preview import preview_stage
from forklab.store.store import Store
from forklab.study.load import load_study

RENDERER = tiny_renderer()
TOKENIZER, START, END = RENDERER.tokenizer, 0, 1
TEXTS = [f"Page {n} says that the colour of the sky is blue. " * (1 + n % 3) for n in range(6)]
DOCUMENTS = RENDERER.documents(TEXTS)
BODIES = [document[1:-1] for document in DOCUMENTS]
FLAT = [id for body in BODIES for id in (*body, END)]
PRETRAIN = {"kind": "pretrain", "data": "web", "epochs": 1, "seq_len": 32, "batch_size": 4, "lr": 1e-2}


def raw(path, ids, dtype="uint16"):
    np.array(ids, dtype).tofile(path)


def llm_c(path, ids, magic=20240520, version=1, dtype="uint16"):
    header = np.zeros(256, np.int32)
    header[:3] = magic, version, len(ids)
    path.write_bytes(header.tobytes() + np.array(ids, dtype).tobytes())


def megatron(path, documents, code=8, dtype="uint16"):
    """Each document is a list of sequences."""
    sequences = list(chain(*documents))
    lengths = np.array(list(map(len, sequences)), np.int32)
    offsets = (np.cumsum(lengths) - lengths).astype(np.int64) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, documents)], dtype=np.int64)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(firsts))
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    raw(path, list(chain(*sequences)), dtype)


def indexed(folder, pattern, tokenizer=TOKENIZER, **settings):
    store, out = Store(folder / ".store"), folder / ".out"
    store.create()
    out.mkdir(exist_ok=True)
    pin = TokenArraySource(tokens_path=pattern, **settings).pin(folder, store, True)
    index_arrays(pin.files, pin.source, tokenizer, store, out)
    return ArrayRows(out, store)


def listed(rows):
    return [rows.tokens(row).tolist() for row in range(len(rows))]


def study_of(folder, source, stage=PRETRAIN, **changes):
    TOKENIZER.save_pretrained(folder / "tokenizer")
    base = {"tokenizer": str(folder / "tokenizer")}
    return one_stage_study(folder, stage | {"data": "ids"}, base=base, data={"ids": source}, **changes)


@pytest.mark.parametrize(
    ("name", "write", "settings"),
    [
        ("a.npy", lambda path: raw(path, FLAT), {"dtype": "uint16"}),
        ("a.npy", lambda path: raw(path, list(chain(*DOCUMENTS)), "uint32"), {"dtype": "uint32"}),
        ("a.npy", lambda path: np.save(path, np.array(FLAT, ">i4")), {}),
        ("a.npy", lambda path: np.save(path, [d + [END] * (150 - len(d)) for d in DOCUMENTS]), {}),
        ("a.bin", lambda path: raw(path, FLAT), {"dtype": "uint16"}),
        ("a.bin", lambda path: llm_c(path, [END, *FLAT]), {"dtype": "uint16"}),
        ("a.bin", lambda path: llm_c(path, FLAT, 20240801, 7, "uint32"), {}),
        ("a.bin", lambda path: megatron(path, [[b[:3], [*b[3:], END]] for b in BODIES], 4, "int32"), {}),
    ],
)
def test_each_format_gives_the_documents_that_its_text_would(tmp_path, name, write, settings):
    write(tmp_path / name)
    assert listed(indexed(tmp_path, name, **settings)) == DOCUMENTS


def test_megatron_files_from_datatroves_writer_are_read(tmp_path):
    writer = pytest.importorskip("datatrove.pipeline.tokens.megatron_tokenizer")
    for size in (2, 4):
        file = writer.MegatronTokenizedFile(str(tmp_path), f"of{size}", token_size=size)
        for body in BODIES:
            file.write([*body, END])
        file.close()
        assert listed(indexed(tmp_path, f"of{size}")) == DOCUMENTS


@pytest.mark.parametrize("pattern", ["a", "a.idx", "a.*", "."])
def test_megatrons_index_parts_documents_that_have_no_end_token(tmp_path, pattern):
    megatron(tmp_path / "a.bin", [[body] for body in BODIES])
    assert listed(indexed(tmp_path, pattern)) == [document[:-1] for document in DOCUMENTS]


def test_documents_are_those_of_a_plain_loop_wherever_chunks_end(tmp_path, monkeypatch):
    rng, tokenizer = np.random.default_rng(0), tiny_renderer(extra_tokens=["<pad>"]).tokenizer
    tokenizer.pad_token = "<pad>"
    pad = tokenizer.pad_token_id
    monkeypatch.setattr(arrays, "LONGEST_DOCUMENT", 4)
    for case in range(40):
        monkeypatch.setattr(arrays, "_TOKENS_AT_ONCE", int(rng.integers(1, 12)))
        ids = rng.choice([START, END, pad, 9, *range(20, 30)], (3, int(rng.integers(4, 15))))
        np.save(tmp_path / f"{case}.npy", ids)
        runs = []
        for row in ids.tolist():
            runs.append([])
            for id in row:
                if id != pad and (runs[-1] or id >= 20):
                    runs[-1].append(id)
                if id < 20 or id == pad:
                    runs.append([])
        expected = [[START, *run[at : at + 4]] for run in runs for at in range(0, len(run), 4)]
        assert listed(indexed(tmp_path, f"{case}.npy", tokenizer, separator=9)) == expected


def test_limit_counts_documents_over_all_files(tmp_path):
    for name in ("0.npy", "1.npy", "2.npy", "3.npy"):
        raw(tmp_path / name, FLAT * (name != "1.npy"))
    assert (
        listed(indexed(tmp_path, "*.npy", dtype="uint16", limit=8, sample="head"))
        == DOCUMENTS + DOCUMENTS[:2]
    )


def test_limit_takes_documents_from_all_files_by_default(tmp_path):
    for file in range(4):
        raw(
            tmp_path / f"{file}.npy",
            [id for n in range(50) for id in (10 + file, 20 + n, TOKENIZER.eos_token_id)],
        )
    taken = {
        tuple(document[1:3]) for document in listed(indexed(tmp_path, "*.npy", dtype="uint16", limit=40))
    }
    assert len(taken) == 40 and {file for file, _ in taken} == {10, 11, 12, 13}


def cut(path, count):
    path.write_bytes(path.read_bytes()[:-count])


@pytest.mark.parametrize(
    ("write", "dtype", "message"),
    [
        (lambda path: raw(path, [5, 6, len(TOKENIZER)]), "uint16", "at position 2 is outside the vocabulary"),
        (lambda path: raw(path, [5, -100], "int32"), "int32", "the id -100"),
        (lambda path: raw(path, FLAT * 2), "uint32", "outside the vocabulary.*`dtype` is uint32"),
        (lambda path: raw(path, FLAT, "uint32"), "uint16", "Try `dtype: uint32`"),
        (lambda path: raw(path, FLAT, "int64"), "uint32", "Try `dtype: uint64`"),
        (lambda path: raw(path, [5, 6, 7]), "uint32", "no whole number of uint32"),
        (lambda path: raw(path, [5, 6, 7], "uint8"), "uint8", "cannot hold the ids"),
        (lambda path: raw(path, FLAT), None, "no header.*`dtype`"),
        (lambda path: raw(path, []), "uint16", "no documents"),
        (lambda path: llm_c(path, FLAT), "uint32", "holds uint16, not uint32"),
        (lambda path: llm_c(path, FLAT, version=2), None, "version 2"),
        (lambda path: (llm_c(path, FLAT), cut(path, 2)), None, "its header describes"),
        (lambda path: (megatron(path, [BODIES]), cut(path, 2)), None, "its index describes"),
        (lambda path: (megatron(path, [BODIES]), cut(path.with_suffix(".idx"), 2)), None, "cut short"),
        (lambda path: megatron(path, [BODIES], code=7), None, "not an index of token ids"),
        (lambda path: np.save(path.open("wb"), np.ones(3)), None, "float64"),
        (lambda path: np.save(path.open("wb"), np.array([[1], None], object)), None, "not a whole array"),
        (lambda path: np.save(path.open("wb"), np.ones((3, 2), int).T), None, "C order"),
    ],
)
def test_a_bad_array_is_refused_by_name(tmp_path, write, dtype, message):
    write(tmp_path / "a.bin")
    with pytest.raises(InputError, match=rf"a\.(bin|idx).*{message}"):
        indexed(tmp_path, "a.bin", dtype=dtype)


def test_a_file_that_changes_under_its_reader_is_refused_and_a_touched_one_is_not(tmp_path):
    raw(path := tmp_path / "a.npy", FLAT)
    rows = indexed(tmp_path, "a.npy", dtype="uint16")
    os.utime(path, (1, 1))
    assert listed(rows) == DOCUMENTS
    for change in (lambda: raw(path, FLAT[::-1]), lambda: raw(path, []), path.unlink):
        change()
        for use in (lambda: rows.tokens(3), lambda: ArrayRows(tmp_path / ".out", Store(tmp_path / ".store"))):
            with pytest.raises(InputError, match=r"a\.npy changed or was removed"):
                use()


def test_arrays_and_rows_of_ids_train_the_weights_that_their_text_does(tmp_path):
    raw(tmp_path / "part-0.npy", FLAT[: (half := len(BODIES[0]) + 1)])
    raw(tmp_path / "part-1.npy", FLAT[half:])
    text = {"path": write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in TEXTS])}
    rows = {"path": write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [*body, END]} for body in BODIES])}
    expected = weights(compute(study_of(tmp_path, text)), "only")
    assert weights(compute(study_of(tmp_path, rows)), "only") == expected
    study = study_of(tmp_path, {"tokens_path": "part-*.npy", "dtype": "uint16"})
    assert study_cost(forklab.plan(study, store=tmp_path / "store")).tokens == len(FLAT)
    made = compute(study)
    assert weights(made, "only") == expected
    key = made.arms[0].stages["only"].data["ids"]
    assert made.store.manifest(key).files.keys() == {"arrays.json", "documents.bin"}
    shown = preview_stage(load_study(study), made.store, "only", None, 9).sequences
    assert [sequence.scored for sequence in shown] == [[f"{text}</s>"] for text in TEXTS]

    (tmp_path / "moved").mkdir()
    for part in tmp_path.glob("part-*"):
        part.rename(tmp_path / "moved" / part.name)
    study = study_of(tmp_path, {"tokens_path": "moved", "dtype": "uint16"})
    assert not forklab.plan(study, store=made.store.root).pending
    assert listed(tokenized_rows(made.store.path(key), made.store)) == DOCUMENTS
    raw(tmp_path / "moved" / "part-0.npy", FLAT)
    assert key not in forklab.plan(study, store=made.store.root).nodes


def test_ids_are_searched_for_eval_items(tmp_path):
    raw(tmp_path / "a.npy", FLAT)
    write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": document} for document in DOCUMENTS])
    write_jsonl(tmp_path / "items.jsonl", [{"text": TEXTS[3]}, {"text": "Nobody wrote these five words."}])

    def outcome(source):
        evals = {"loss": {"kind": "loss", "data": "items"}}
        study = study_of(tmp_path, source)
        results = run_tiny(study, set={"data.items": {"path": "items.jsonl"}, "evals": evals})
        return results.design.evals[0].overlap, {a.kind for a in results.alarms if "overlap" in a.kind}

    assert outcome({"tokens_path": "a.npy", "dtype": "uint16"}) == (("1",), {"overlap"})
    assert outcome({"path": "ids.jsonl"}) == (("1",), {"overlap"})


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ({}, {}, r"data\.ids: .*a\.npy: the id 999"),
        ({"holdout": 2}, {}, "'holdout' needs rows of text"),
        ({}, {"stages.only": {"kind": "sft", "data": "ids", "steps": 1}}, "only pretraining reads"),
        ({}, {"evals": {"loss": {"kind": "loss", "data": "ids"}}}, "only pretraining reads"),
        ({}, {"base.tokenizer": {"vocab_size": 258}}, "Set base.tokenizer"),
    ],
)
def test_a_study_that_cannot_use_its_array_trains_nothing(tmp_path, source, changes, message):
    raw(tmp_path / "a.npy", [*FLAT, 999])
    study = study_of(tmp_path, {"tokens_path": "a.npy", "dtype": "uint16"} | source)
    if stage := changes.get("stages.only"):
        study, changes = study_of(tmp_path, json.loads(study.read_text())["data"]["ids"], stage), {}
    with pytest.raises(InputError, match=message):
        run_tiny(study, set=changes)
    assert not list(tmp_path.glob("store/*/stage-*"))


def test_labels_and_masks_train_as_the_chat_does(tmp_path):
    chats = [
        [{"role": "user", "content": f"Say {n}"}, {"role": "assistant", "content": f"{n}"}] for n in range(4)
    ]
    (a, b, c, d), stage = [RENDERER.chat(chat)[0] for chat in chats], {"kind": "sft", "epochs": 1, "lr": 1e-2}
    rows = [
        {"input_ids": a.tokens, "labels": np.where(a.scored, a.tokens, -100).tolist()},
        {"input_ids": b.tokens, "completion_mask": b.scored},
        {"input_ids": json.dumps(c.tokens), "assistant_masks": list(map(int, c.scored))},
        {
            "input_ids": [*d.tokens, 7],
            "loss_mask": [*d.scored, 1],
            "attention_mask": [1] * len(d.tokens) + [0],
        },
    ]
    files = (
        write_jsonl(tmp_path / "a.jsonl", rows),
        write_jsonl(tmp_path / "b.jsonl", [{"messages": c} for c in chats]),
    )
    of_ids, of_text = (weights(compute(study_of(tmp_path, {"path": file}, stage)), "only") for file in files)
    assert of_ids == of_text


@pytest.mark.parametrize(
    ("view", "fields", "message"),
    [
        (ids_as_document, {"input_ids": [5, 999]}, "999 is outside the vocabulary"),
        (ids_as_document, {"input_ids": [5, -1]}, "-1 is outside the vocabulary"),
        (ids_as_document, {"input_ids": [5, 6.5]}, "whole numbers"),
        (ids_as_document, {"input_ids": [5, 6], "labels": [5, -100]}, "Use an sft stage"),
        (ids_as_chat, {"input_ids": [5, 6]}, "where the reply starts"),
        (ids_as_chat, {"input_ids": [5, 6], "labels": [6, -100]}, "Do not shift"),
        (ids_as_chat, {"input_ids": [5, 6], "completion_mask": [1]}, "has 1 values"),
    ],
)
def test_a_bad_row_of_ids_is_refused_by_line(view, fields, message):
    with pytest.raises(InputError, match=f"a.jsonl:3.*{message}"):
        view(Row(fields, "a.jsonl:3"), TOKENIZER)


def test_text_beside_ids_is_read_unless_columns_names_the_ids():
    fields = {"text": "Hello", "input_ids": [5]}
    assert not holds_ids(Row(fields, ""))
    assert holds_ids(Row(fields, "", frozenset({"input_ids"})))
