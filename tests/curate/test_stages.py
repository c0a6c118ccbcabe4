import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import wordfreq
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.svm import LinearSVC
from support.filters import prose

from forklab.curate import words
from forklab.curate.classifiers import (
    Stack,
    fasttext_lines,
    fit_blocklist,
    fit_svm,
    flatten_trees,
    fold_fasttext,
    train_fasttext,
    word_lists,
)
from forklab.curate.features import FAMILIES, age_percentile, find_notation, readability, unknown_share
from forklab.curate.inputs import read_norms
from forklab.curate.words import Lexicon, char_counts, word_counts
from forklab.errors import InputError

NOTATION = {
    "power": ["x² + 1", "2^10", "5³", "(a+b)^n"],
    "root": ["√2", "sqrt(2)"],
    "log_trig": ["sin(30)", "cos θ", "log_2 8", "ln(3)"],
    "equation": ["y = 3x + 2", "2n + 3 = 11", "x + 12 = 5. x = -7", "3x = 9"],
    "calculus": ["∫ t", r"\frac{1}{2}", "dy/dx"],
    "inequality": ["x > 3", "a ≤ b", "2x + 1 < 9"],
    "function": ["f(x)", "g'(2)"],
    "chemistry": ["H2O", "CO₂", "C6H12O6", "H2SO4"],
}
PLAIN = [
    *(
        "12 cm²",
        "5 m²",
        "8 ft^3",
        "3 x 4 = 12",
        "3x4=12",
        "6 x __ = 42",
        "12 + 30 = 42",
        "7 > 3",
        "1 m = 100 cm",
    ),
    *(
        "a log (of wood)",
        "the dog(s)",
        "K2 and PS4",
        "<p>3 cats</p>",
        "and/or",
        "max = 3",
        "It's (mostly) fine.",
    ),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_notation_is_found_anywhere_in_a_text(family):
    padding = "Some words come first. " * 9
    texts = [text for case in NOTATION[family] for text in (case, f"{padding}{case} {padding}")]
    assert find_notation(texts)[:, FAMILIES.index(family)].all()


def test_primary_school_notation_is_left_alone():
    assert [text for text, found in zip(PLAIN, find_notation(PLAIN), strict=True) if found.any()] == []


def test_ages_come_from_the_norms_then_from_frequency():
    norms = {"cat": 3.5, "dog": 3.0, "null": 11.0, "tariff": 13.25}
    tokens = Lexicon(norms).tokenize(["Cat's dog, 12 null\n\n\ntariff!", "enzyme", "", "12", "cat qzxqzxv"])
    estimate = 14.602716 - 1.504689 * wordfreq.zipf_frequency("enzyme", "en")
    expected = [np.percentile(list(norms.values()), 95), estimate, 0, 0, 3.5]
    assert age_percentile(tokens) == pytest.approx(expected, abs=0.011)
    assert unknown_share(tokens).tolist() == [0, 0, 0, 0, 0.5]


def test_forgetting_words_changes_no_measure(monkeypatch):
    texts = [document.text + " Ünï 3.5%" for document in prose(8, 1)]
    expected = readability(Lexicon({}).tokenize(texts))
    monkeypatch.setattr(words, "_CACHED_PIECES", 3)
    lexicon = Lexicon({})
    assert np.array_equal(np.concatenate([readability(lexicon.tokenize([text])) for text in texts]), expected)


def test_ngram_counts_match_counting_by_hand():
    texts = ["a b a b a", "", "x", "banana banana = 1"]
    by_word, by_char = word_counts(Lexicon({}).tokenize(texts)), char_counts(texts)
    for row, text in enumerate(texts):
        tokens, padded = ["start", *text.split()], f" {text} "
        grams = Counter(tokens) + Counter(pairwise(tokens))
        assert sorted(by_word[[row]].data) == sorted(grams.values())
        runs = Counter(padded[start : start + 4] for start in range(len(padded) - 3))
        assert sorted(by_char[[row]].data) == sorted(runs.values())
    assert char_counts([""]).nnz == 0


@pytest.fixture(scope="module")
def counted():
    documents = prose(200, 0)
    counts = word_counts(Lexicon({}).tokenize([document.text for document in documents]))
    return counts, np.array([not document.in_scope for document in documents])


def test_folded_fasttext_scores_as_the_library_does(counted):
    counts, beyond = counted
    lines = fasttext_lines(counts)
    model = train_fasttext(lines[:150], beyond[:150], 0)
    labels, chances = model.predict(lines[150:], k=2)
    expected = [chance[label.index("__label__1")] for label, chance in zip(labels, chances, strict=True)]
    assert np.ptp(expected) > 0.5
    assert 1 / (1 + np.exp(-fold_fasttext(model).score(counts[150:]))) == pytest.approx(expected, abs=1e-4)


def test_the_svm_scores_as_scikit_learn_does(counted):
    counts, beyond = counted
    vectors = TfidfTransformer(sublinear_tf=True).fit_transform(counts[:, (counts > 0).sum(axis=0) >= 2])
    expected = LinearSVC(tol=1e-6).fit(vectors, beyond).decision_function(vectors)
    assert fit_svm(counts, beyond, 1.0, 0).score(counts) == pytest.approx(expected, abs=0.05)


def test_flat_trees_vote_as_scikit_learn_does():
    rows = np.random.default_rng(0).normal(size=(400, 5))
    forest = ExtraTreesClassifier(5, max_depth=12, random_state=0).fit(
        rows[:300], rows[:300].prod(axis=1) > 0
    )
    stack = Stack(np.zeros(5), np.zeros(1), *flatten_trees(forest.estimators_))
    assert stack.vote(rows[300:]) == pytest.approx(forest.predict_proba(rows[300:])[:, 1])


def test_the_blocklist_holds_words_with_a_log_ratio_of_four():
    lexicon = Lexicon({})
    tokens = lexicon.tokenize(["the cat sat"] * 8 + ["the Isotope sat"] * 7 + ["the isotope quark"])
    blocklist = fit_blocklist(word_lists(tokens), np.arange(16) >= 8)
    assert blocklist.ratios == {"isotope": round(math.log2(8.5 / 0.5), 3)}
    assert blocklist.score(lexicon.tokenize(["An ISOTOPE.", "isotopes", ""])).tolist() == [4.087, 0, 0]


def test_norms_skip_missing_ages_and_keep_the_word_null(tmp_path):
    path = tmp_path / "aoa.csv"
    path.write_text("\ufeffWord,AoA_Kup_lem\nnull,11.5\nrare,NA\nCat,3\n", encoding="utf-8")
    assert read_norms(path) == {"null": 11.5, "cat": 3}
    path.write_text("word,aoa\ncat,3\ndog,96\n")
    with pytest.raises(InputError, match=r"aoa\.csv:3: 96 is no age"):
        read_norms(path)
