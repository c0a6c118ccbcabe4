import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom
from support.filters import arithmetic, prose, prose_filter

from forklab.curate.audit import audit_filter
from forklab.curate.calibration import describe_bound
from forklab.curate.classifiers import fit_svm
from forklab.curate.filter import load_filter
from forklab.curate.fit import fit_filter
from forklab.curate.folds import deal_folds, mean_of_folds
from forklab.curate.inputs import Labelled, distinct, read_labelled
from forklab.curate.words import char_counts
from forklab.errors import InputError


def test_the_leak_on_unseen_documents_meets_the_limit():
    audit = audit_filter(prose_filter()[1], prose(4000, 1))
    # Keeping the texts without a hard word is about the best rule: recall 67%, leak 3%.
    assert 0.01 < audit.leak.value <= 0.1
    assert audit.recall.value > 0.6


def test_every_label_trains_the_filter_and_counts_in_its_bound():
    summary = load_filter(prose_filter()[0]).summary
    assert summary["training_beyond"] == summary["calibration"] == 300
    leaked = summary["calibration_leaked"]
    assert binom.cdf(leaked, 300, 0.1) <= 0.05 < binom.cdf(leaked + 1, 300, 0.1)
    assert binom.cdf(leaked, 300, summary["leak_bound"]) == pytest.approx(0.05)
    assert f"about 95% confidence ({leaked} of 300" in describe_bound(summary)


def test_labels_that_can_only_be_memorised_do_not_loosen_the_threshold(tmp_path):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(1000)]
    texts = [" ".join(rng.choices(words, k=15)) for _ in range(2300)]
    labels = [Labelled(text, index % 2 == 0) for index, text in enumerate(texts[:300])]
    # Scores of the training documents would part the classes, and about half of the new texts would pass.
    assert fit_filter(labels, tmp_path, 0.1).reasons(texts[300:]).count(None) <= 200


def test_the_mean_of_the_folds_scores_as_its_members_do_and_no_member_scores_its_own_documents():
    documents = prose(200, 0)
    counts, beyond = char_counts([d.text for d in documents]), np.array([not d.in_scope for d in documents])
    folds, members = deal_folds(beyond, 10, 0), []
    assert np.sum(folds, axis=0).tolist() == [1] * 200
    assert [beyond[fold].sum() for fold in folds] == [10] * 10

    def fit(rows, seed):
        members.append((~rows, fit_svm(counts[rows], beyond[rows], 1.0, seed)))
        return members[-1][1]

    mean, scores = mean_of_folds(fit, counts, folds, 0)
    for unseen, member in members:
        assert np.array_equal(scores[unseen], member.score(counts[unseen]))
    new = char_counts([document.text for document in prose(200, 1)])
    assert mean.score(new) == pytest.approx(np.mean([m.score(new) for _, m in members], axis=0), abs=0.02)


def test_order_and_copies_do_not_change_the_filter(tmp_path):
    folder, first = prose_filter()
    documents = prose(600, 0)
    copies = [replace(document, text=document.text + " ") for document in documents[:100]]
    second = fit_filter(copies + documents[::-1], tmp_path, 0.1)
    assert second.summary["duplicates"] == 100
    assert second.thresholds == first.thresholds
    for name in ("weights.safetensors", "words.json"):
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()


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
        (prose(100, 0), 0.05, "at least 59 .* there are 50. Label 9 more"),
        (prose(100, 0) * 9, 0.01, "at least 299 .* there are 50"),
        (prose(200, 0)[1::2], 0.05, "10 distinct documents in scope"),
        (prose(40, 0)[::2] + prose(16, 0)[1::2], 0.5, "10 distinct documents beyond the scope"),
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
