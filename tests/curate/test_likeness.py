import json
import random
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support.filters import EASY, HARD, arithmetic, prose, prose_filter, write_labelled, write_rows
from typer.testing import CliRunner

from forklab.cli.curate import app
from forklab.curate.filter import load_filter
from forklab.curate.fit import fit_filter
from forklab.curate.inputs import read_labelled
from forklab.curate.likeness import TOLERANCE, Histogram, Reference
from forklab.errors import NodeError
from forklab.runner.apply import apply_filter

FRESH = prose(1200, 7)


def differing(texts, cascade=None, copies=1):
    cascade = cascade or prose_filter()[1]
    likeness = cascade.compare(cascade.examine(texts, [copies] * len(texts))[1])
    return {difference.partition(" (")[0] for difference in likeness.differences}


@pytest.mark.parametrize("copies", [1, 10**9])
@pytest.mark.parametrize("sides", [(True,), (False,), (True, False)])
def test_neither_the_share_in_scope_nor_the_size_makes_a_corpus_unlike(sides, copies):
    assert not differing([each.text for each in FRESH if each.in_scope in sides], copies=copies)


def test_the_labelled_documents_and_blank_rows_raise_nothing():
    assert not differing([each.text for each in prose(600, 0)] + ["", " \n"] * 600)


@pytest.mark.parametrize(
    ("change", "named", "not_named"),
    [
        (lambda text: f"{text} {text}", "length", "sentence length"),
        (lambda text: text.replace(" ", ". ", 3), "sentence length", "vocabulary"),
        (lambda text: text.translate(str.maketrans("a", "o")), "vocabulary", "length"),
        (lambda text: text.replace(" ", "+", 3), "numbers and symbols", "length"),
    ],
)
def test_the_alarm_names_what_differs(change, named, not_named):
    found = differing([change(each.text) for each in FRESH[:400]])
    assert named in found
    assert not_named not in found


def test_scores_between_two_separate_classes_are_no_mix_of_them(tmp_path):
    cascade = fit_filter(arithmetic(600, 0), tmp_path, 0.05)
    assert not differing([each.text for each in arithmetic(3000, 1)], cascade)
    (gap,) = cascade.compare({"scores 5": 500}).gaps
    assert gap.distance > gap.limit


def test_copies_in_the_labels_count_as_they_do_in_the_corpus(tmp_path):
    def with_boilerplate(documents):
        return documents + [replace(documents[0], text="the dog.")] * len(documents)

    cascade = fit_filter(with_boilerplate(prose(300, 0)), tmp_path, 0.1)
    assert not differing([each.text for each in with_boilerplate(FRESH)], cascade)


def test_with_equal_classes_the_gap_and_its_limit_are_those_of_the_two_sample_test():
    rng = np.random.default_rng(0)
    labels, corpus = rng.poisson(20, 800), rng.poisson(23, 500)
    edges = np.arange(60.0)
    shares = (labels[:, None] <= edges).mean(axis=0).tolist()
    reference = Reference([], {"length": Histogram(edges.tolist(), shares, shares, (800, 800))})
    (gap,) = reference.compare(Counter(f"length {value}" for value in corpus)).gaps
    assert gap.distance == pytest.approx(stats.ks_2samp(labels, corpus).statistic)
    assert gap.limit - TOLERANCE == pytest.approx(stats.kstwobign.isf(0.01 / 6) * (1 / 800 + 1 / 500) ** 0.5)


def test_the_profile_does_not_grow_with_the_corpus():
    rng = random.Random(0)
    texts = [" ".join(rng.choices([*EASY, *HARD, "7", "."], k=rng.randrange(1, 60))) for _ in range(2000)]
    cascade = prose_filter()[1]
    reasons, profile = cascade.examine(texts)
    assert reasons == cascade.reasons(texts)
    assert len(profile) <= 6 * 24
    assert profile == cascade.examine(texts[:700])[1] + cascade.examine(texts[700:])[1]


def test_apply_fails_and_keeps_its_output_unless_an_unlike_corpus_is_accepted(tmp_path):
    corpus = write_rows(tmp_path / "short.jsonl", [{"text": each.text[:20]} for each in FRESH[:200]])
    command = ["apply", str(prose_filter()[0]), str(corpus), "--out", str(tmp_path / "out")]
    for _ in range(2):  # The second time, the output is already complete.
        failed = CliRunner().invoke(app, command)
        summary = json.loads((tmp_path / "out" / "summary.json").read_text())
        (warning,) = summary["warnings"]
        assert isinstance(failed.exception, NodeError)
        assert warning in str(failed.exception) and "--accept-unlike" in str(failed.exception)
        assert (summary["input"], summary["unlike_calibration"]) == (200, True)
    accepted = CliRunner().invoke(app, [*command, "--accept-unlike"])
    assert (accepted.exit_code, accepted.stderr) == (0, f"warning: {warning}\n")
    assert apply_filter(prose_filter()[0], corpus, tmp_path / "out", accept_unlike=True) == summary
    assert "length (100% of its documents have under" in warning
    assert "Label a random sample of this corpus" in warning


@pytest.mark.parametrize(("size", "unlike", "warnings"), [(200, False, 0), (3, None, 1)])
def test_a_like_corpus_passes_unless_it_is_too_small_to_tell(tmp_path, size, unlike, warnings):
    corpus = write_labelled(tmp_path / "corpus.jsonl", FRESH[:size])
    summary = apply_filter(prose_filter()[0], corpus, tmp_path / "out")
    assert (summary["unlike_calibration"], len(summary["warnings"])) == (unlike, warnings)


def test_a_released_filter_says_that_it_has_nothing_to_compare_with(tmp_path):
    zipfile.ZipFile(Path(__file__).parents[1] / "release/244468a/filter.zip").extractall(tmp_path / "old")
    (manifest,) = tmp_path.rglob("filter.json")
    corpus = write_labelled(tmp_path / "corpus.jsonl", FRESH[:50])
    summary = apply_filter(manifest.parent, corpus, tmp_path / "out")
    assert summary["unlike_calibration"] is None
    assert "saved without a profile" in summary["warnings"][0]


def test_a_saved_filter_compares_a_corpus_as_the_fitted_one_does():
    folder, fitted = prose_filter()
    profile = fitted.examine([each.text for each in FRESH[:99]])[1]
    assert load_filter(folder).compare(profile) == fitted.compare(profile)


@pytest.mark.slow
def test_novels_are_unlike_clear_and_its_other_passages_are_not(shared_data, tmp_path):
    passages = read_labelled(shared_data / "clear_ease.jsonl")
    random.Random(0).shuffle(passages)
    cascade = fit_filter(passages[500:], tmp_path, 0.05)
    assert not differing([each.text for each in passages[:500]], cascade)
    assert not differing([each.text for each in passages], cascade)
    for novel in ("alice.txt", "frank.txt"):
        assert "length" in differing((shared_data / novel).read_text().split("\n\n"), cascade)
