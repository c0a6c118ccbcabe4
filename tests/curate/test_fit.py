import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support.filters import arithmetic, prose, prose_filter

from forklab.curate.audit import audit_filter
from forklab.curate.filter import load_filter
from forklab.curate.fit import fit_filter, split_documents
from forklab.curate.inputs import Labelled, distinct, read_labelled
from forklab.errors import InputError


def test_the_leak_on_unseen_documents_meets_the_limit():
    audit = audit_filter(prose_filter()[1], prose(4000, 1))
    # Keeping the texts without a hard word is about the best rule: recall 67%, leak 3%.
    assert 0.01 < audit.leak.value <= 0.1
    assert audit.recall.value > 0.6


def test_the_stated_bound_is_that_of_the_saved_cascade():
    folder, _ = prose_filter()
    cascade = load_filter(folder)
    _, calibration = split_documents(distinct(prose(600, 0))[0], 0.1, 0)
    leaked = cascade.reasons([document.text for document in calibration]).count(None)
    assert (leaked, len(calibration)) == (
        cascade.summary["calibration_leaked"],
        cascade.summary["calibration"],
    )
    assert leaked > 0
    assert cascade.summary["leak_bound"] <= 0.1


def test_order_and_copies_do_not_change_the_filter(tmp_path):
    folder, first = prose_filter()
    documents = prose(600, 0)
    copies = [replace(document, text=document.text + " ") for document in documents[:100]]
    second = fit_filter(copies + documents[::-1], tmp_path, 0.1)
    assert second.summary["duplicates"] == 100
    assert second.thresholds == first.thresholds
    for name in ("weights.safetensors", "words.json"):
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


def test_calibration_documents_choose_only_the_last_threshold(tmp_path, monkeypatch):
    folder, first = prose_filter()
    training, calibration = split_documents(distinct(prose(600, 0))[0], 0.1, 0)
    easier = [replace(other, in_scope=False) for other in prose(len(calibration), 5)]
    monkeypatch.setattr("forklab.curate.fit.split_documents", lambda *_: (training, easier))
    second = fit_filter(prose(600, 0), tmp_path, 0.1)
    assert [stage for stage, value in first.thresholds.items() if second.thresholds[stage] != value] == [
        "combined"
    ]
    texts = [document.text for document in prose(100, 2)]
    assert np.array_equal(second.scores(texts), load_filter(folder).scores(texts), equal_nan=True)


def test_a_text_with_both_labels_counts_as_beyond():
    documents = [Labelled("a b c", True), Labelled("A  b c", False), Labelled("a b d", True)]
    unique, conflicts = distinct(documents)
    assert (set(unique), conflicts) == (set(documents[1:]), 1)


def test_short_sums_are_separated_without_a_needless_leak(tmp_path):
    audit = audit_filter(fit_filter(arithmetic(600, 0), tmp_path, 0.05), arithmetic(2000, 1))
    assert audit.leak.count == 0
    assert audit.recall.value > 0.99


def test_the_paper_preset_gives_an_exact_keep_list(tmp_path):
    norms = {"ball": 15.0}
    documents = [d for d in prose(300, 0) if not d.in_scope] + [
        Labelled(f"we play {n} times", True) for n in range(99)
    ]
    cascade = fit_filter(documents, tmp_path, 0.1, norms=norms, preset="paper")
    cases = {
        "we play 3 times": None,
        "we play 3 times\n\n\n" * 40: None,
        " \n": "empty",
        "we play ball": "aoa",
        "Кошечка гуляла дворами": "unknown_words",
        "we play with the dog 3 times": "blocklist",
        "we play 3^2 times": "notation",
    }
    assert load_filter(tmp_path).reasons(list(cases)) == list(cases.values())
    assert (cascade.thresholds["aoa"], cascade.thresholds["unknown_words"]) == (12, 0.05)


def test_a_score_does_not_depend_on_the_batch():
    cascade = prose_filter()[1]
    texts = [document.text for document in prose(30, 3)] + ["", "\0", "½ İ ² \ud800", "=" * 5000]
    alone = np.concatenate([cascade.scores([text]) for text in texts])
    assert np.array_equal(cascade.scores(texts), alone, equal_nan=True)
    assert cascade.reasons([]) == []
    assert cascade.reasons(["", "a"] * 9000) == cascade.reasons(["", "a"]) * 9000


@pytest.mark.parametrize(
    ("documents", "max_leak", "message"),
    [
        (prose(100, 0), 0.05, "at least 69 .* there are 50. Label 19 more"),
        (prose(100, 0) * 9, 0.01, "at least 309 .* there are 50"),
        (prose(200, 0)[1::2], 0.05, "10 distinct documents in scope"),
        (prose(10, 0), 5, "such as 0.05"),
        (prose(10, 0), float("nan"), "such as 0.05"),
    ],
)
def test_too_few_labels_say_how_many_are_needed(tmp_path, documents, max_leak, message):
    with pytest.raises(InputError, match=message):
        fit_filter(documents, tmp_path / "filter", max_leak)
    assert not (tmp_path / "filter").exists()


def test_fitting_overwrites_nothing_but_a_filter(tmp_path):
    (tmp_path / "words.json").write_text("mine")
    with pytest.raises(InputError, match="would replace"):
        fit_filter(prose(600, 0), tmp_path, 0.1)
    assert (tmp_path / "words.json").read_text() == "mine"
    (shutil.copytree(prose_filter()[0], tmp_path / "old") / "embeddings").mkdir()
    with pytest.raises(InputError, match=r"would replace .*embeddings"):
        fit_filter(prose(600, 0), tmp_path / "old", 0.1)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights.safetensors", lambda data: data[:-1], "missing or damaged"),
        ("filter.json", lambda data: data[:40], "edited or damaged"),
        (
            "filter.json",
            lambda data: data.replace(b'"threshold": 0.0', b'"threshold": 9.0'),
            "edited or damaged",
        ),
        ("filter.json", lambda data: json.dumps({"format": 3}).encode(), "has format 3"),
        ("reference.json", lambda data: data[:-1], "missing or damaged"),
    ],
)
def test_a_changed_filter_is_refused(tmp_path, name, change, message):
    moved = shutil.copytree(prose_filter()[0], tmp_path / "moved")
    assert load_filter(moved).thresholds == prose_filter()[1].thresholds
    (moved / name).write_bytes(change((moved / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        load_filter(moved)


def test_a_row_without_a_text_column_is_noted_and_a_column_can_be_named(tmp_path):
    path, notes = tmp_path / "exam.jsonl", []
    path.write_text('{"question": "Why?", "choices": ["x", "y"], "answer": "B", "in_scope": 1, "grade": NaN}')
    assert read_labelled(path, "question", notes.append) == [Labelled("Why?", True)]
    assert not notes
    read_labelled(path, None, notes.append)
    assert "exam.jsonl:1 has no text column" in notes[0] and r"'Why?\n\nA. x\nB. y\n\nB'" in notes[0]
    path.write_text('{"stem": "Why?", "in_scope": 1}')
    with pytest.raises(InputError, match="--text-column"):
        read_labelled(path)


def test_labels_are_read_as_people_type_them(tmp_path):
    path = tmp_path / "labels.csv"
    path.write_text("Text,In Scope,grade\none,Yes,K\ntwo,FALSE,\n")
    assert read_labelled(path) == [Labelled("one", True, "K"), Labelled("two", False)]
    path.write_text("text,in_scope\none,yes\ntwo,maybe\n")
    with pytest.raises(InputError, match=r"labels\.csv:3"):
        read_labelled(path)
