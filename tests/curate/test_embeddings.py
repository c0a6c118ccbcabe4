import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from datatrove.data import Document
from safetensors.torch import load_file, save_file
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from support.filters import EASY, HARD, prose, prose_filter, tiny_encoder, write_labelled
from transformers import AutoModel, AutoTokenizer
from typer.testing import CliRunner

from forklab.cli.curate import app
from forklab.curate import embeddings
from forklab.curate.audit import audit_filter
from forklab.curate.embeddings import EXAMPLE, MOST_WINDOWS, Embedder, fit_head, load_embedder
from forklab.curate.filter import load_filter
from forklab.curate.fit import fit_filter
from forklab.curate.inputs import Labelled
from forklab.curate.pipeline import CascadeFilter
from forklab.errors import InputError
from forklab.runner import apply

LABELS, FRESH = prose(300, 0), prose(300, 1)
TEXTS = [document.text for document in FRESH]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    """The model's own folder is gone, so the filter has to stand alone."""
    root = tmp_path_factory.mktemp("saved")
    fitted = fit_filter(LABELS, root / "filter", 0.1, embeddings=shutil.copytree(base, root / "model"))
    shutil.rmtree(root / "model")
    return root / "filter", fitted


def plain_states(folder, text):
    with torch.no_grad():
        inputs = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
        layers = AutoModel.from_pretrained(folder)(**inputs, output_hidden_states=True).hidden_states
    return torch.cat([layers[1][0], layers[2][0]], dim=1).numpy()


def test_a_vector_is_the_mean_of_the_middle_and_last_layers_over_all_windows(base):
    first, second = "cat " * 30, "enzyme tariff"
    states = [plain_states(base, text) for text in (first, second)]
    expected = [states[1].mean(axis=0), np.concatenate(states).mean(axis=0), states[0].mean(axis=0)]
    embedder = load_embedder(base)
    for embed in (embedder.embed, embedder.embed_exactly):
        assert np.allclose(embed([second, first + second, first]), expected, atol=1e-5)
    assert np.isfinite(embedder.embed(["", "\0", "\ud800"])).all()


def test_a_very_long_text_is_read_in_a_few_windows_from_end_to_end(base):
    words = [*EASY, *HARD][: 3 * MOST_WINDOWS - 2]
    whole, every_third = ("".join(f"{word} " * 30 for word in some) for some in (words, words[::3]))
    assert len(words[::3]) == MOST_WINDOWS
    assert np.allclose(*load_embedder(base).embed([whole, every_third]), atol=1e-5)


def test_the_saved_filter_is_the_one_that_was_certified(saved):
    folder, fitted = saved
    cascade = load_filter(folder)
    assert list(cascade.thresholds)[-2:] == ["combined", "embeddings"]
    assert cascade.reasons(TEXTS) == fitted.reasons(TEXTS)
    assert cascade.summary["leak_bound"] <= 0.1
    assert audit_filter(cascade, FRESH).stages[-1].beyond_dropped.count > 0


@pytest.mark.parametrize("error", [0.0, 0.3])
def test_bf16_changes_no_decision_even_where_it_is_far_off(saved, error, monkeypatch):
    def with_bf16(fast):
        embedder = replace(saved[1].embeddings.embedder, fast_bf16=fast)
        return replace(saved[1], embeddings=replace(saved[1].embeddings, embedder=embedder))

    def roughly(embedder, texts):
        vectors = embed_roughly(embedder, texts)
        return vectors + np.random.default_rng(0).normal(0, error, vectors.shape)

    embed_roughly = Embedder.embed_roughly
    monkeypatch.setattr(Embedder, "embed_roughly", roughly)
    plain, fast = (with_bf16(each).scores(TEXTS) for each in (False, True))
    assert saved[1].reasons_from(plain) == saved[1].reasons_from(fast)
    # The rough scores stand if they pass their check, and all are computed again if they do not.
    assert np.array_equal(plain, fast, equal_nan=True) == (error > 0)


@pytest.mark.parametrize(
    ("has_model", "rows", "gpus", "workers"),
    [(True, 5, (), 1), (True, 300, (), 12), (True, 300, ("0", "1"), 8), (False, 300, (), 1)],
)
def test_a_model_gets_every_core_or_gpu_if_the_corpus_is_worth_it(
    has_model, rows, gpus, workers, saved, tmp_path, monkeypatch
):
    def run_here(work, take, allocation):
        allocations.append(allocation)
        real_run_here(work, take, apply.Allocation(1, ranks=1, threads=1))

    allocations, real_run_here = [], apply.run_here
    monkeypatch.setattr(apply, "run_here", run_here)
    monkeypatch.setattr(apply, "_MODEL_BYTES_PER_WORKER", 1000)
    monkeypatch.setattr(apply, "allocate_for_data", lambda: apply.Allocation(12, ranks=1, threads=1))
    monkeypatch.setattr(apply, "visible_gpus", lambda: gpus)
    folder, cascade = saved if has_model else prose_filter()
    summary = apply.apply_filter(folder, write_labelled(tmp_path / "c.jsonl", FRESH[:rows]), tmp_path / "out")
    assert [(each.jobs, each.gpus) for each in allocations] == [(workers, gpus)]
    assert summary["kept"] == cascade.reasons(TEXTS[:rows]).count(None)


def test_a_text_at_the_very_threshold_gets_one_decision_in_any_batch(saved):
    cascade = saved[1]
    scores = cascade.scores(TEXTS)[:, -1]
    for row in np.flatnonzero(np.isfinite(scores))[:6]:
        near = replace(cascade, thresholds={**cascade.thresholds, "embeddings": scores[row]})
        batches = ([], TEXTS[:9], ["the cat sat " * 20, "dog"])
        assert len({near.scores([TEXTS[row], *others])[0, -1] for others in batches}) == 1


class Topics(Embedder):
    """Knows the topic of every made-up word, as a real model knows those of real words."""

    def embed(self, texts):
        noise = [np.random.default_rng(list(text.encode())).normal(size=20) for text in texts]
        return np.array(noise) + [[sum(map(ord, text)) % 2] for text in texts]

    embed_exactly = embed

    def save(self, folder):
        pass


def test_embeddings_keep_what_word_counts_cannot_tell_apart(tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=9)) for _ in range(1000)]
    documents = [Labelled(text, sum(map(ord, text)) % 2 == 0) for text in texts]
    plain, informed = (
        audit_filter(fit_filter(documents[:400], tmp_path, 0.1, embeddings=embedder), documents[400:])
        for embedder in (None, Topics(None, None, "topics", None))
    )
    assert plain.recall.value < 0.2
    assert informed.recall.value > 0.9
    assert informed.leak.value <= 0.1


@pytest.mark.parametrize("useful", ["combined", "embeddings"])
def test_the_blend_leans_on_the_member_that_knows(useful):
    rng = np.random.default_rng(0)
    beyond = np.arange(2400) % 2 == 0
    vectors, combined = rng.normal(size=(2400, 100)), rng.normal(size=2400)
    if useful == "combined":
        combined += 3 * beyond
    else:
        vectors += 0.3 * beyond[:, None]
    head, _ = fit_head(vectors[:400], combined[:400], beyond[:400])
    right = (head.score(vectors[400:], combined[400:]) > 0) == beyond[400:]
    # The classes lie three standard deviations apart, so no rule is right more than 93% of the time.
    assert right.mean() > 0.88


@pytest.mark.parametrize("landmarks", [40, 15])
def test_the_closed_form_is_what_leaving_each_row_out_gives(landmarks, monkeypatch):
    monkeypatch.setattr(embeddings, "_PENALTIES", [0.3])
    rng = np.random.default_rng(0)
    rows, targets, new = rng.normal(size=(40, 3)), rng.normal(size=40), rng.normal(size=(5, 3))
    ((weights, left_out),) = embeddings._ridge_fits(rows, np.arange(landmarks), targets)
    features = Nystroem(gamma=1, n_components=landmarks).fit(rows[:landmarks]).transform
    ridge = Ridge(0.3, fit_intercept=False)
    assert np.allclose(left_out, cross_val_predict(ridge, features(rows), targets, cv=LeaveOneOut()))
    expected = ridge.fit(features(rows), targets).predict(features(new))
    assert np.allclose(embeddings._kernel(new, rows[:landmarks]) @ weights, expected)


def test_the_commands_and_the_datatrove_step_agree(base, saved, tmp_path):
    def curate(*words):
        result = CliRunner().invoke(app, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return result.stdout

    labels, corpus = (write_labelled(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate([LABELS, FRESH]))
    folder = shutil.copytree(saved[0], tmp_path / "filter")
    curate("fit", labels, "--out", folder, "--max-leak", 0.1, "--embeddings", base)
    for name in ("weights.safetensors", "embeddings/model.safetensors"):
        assert (folder / name).read_bytes() == (saved[0] / name).read_bytes()
    kept = [text for text, reason in zip(TEXTS, saved[1].reasons(TEXTS), strict=True) if reason is None]
    audit = json.loads(curate("audit", folder, corpus, "--json"))
    assert audit["in_scope_kept"] + audit["beyond_kept"] == len(kept) > 0
    curate("apply", folder, corpus, "--out", tmp_path / "out")
    lines = (tmp_path / "out" / "kept" / "00000.jsonl").read_text().splitlines()
    assert [json.loads(line)["text"] for line in lines] == kept
    step = CascadeFilter(folder, batch_size=7)
    assert [each.text for each in step.run(Document(text, text) for text in TEXTS)] == kept


def test_a_changed_copy_of_the_model_is_refused(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "filter")
    (folder / "embeddings" / "config.json").write_text("{}")
    with pytest.raises(InputError, match=r"config\.json is missing or damaged"):
        load_filter(folder)


def drop_a_tensor(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["encoder.layer.0.output.dense.weight"]
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), {}, "Cannot load the embedding model"),
        (
            lambda folder: (folder / "model.safetensors").write_text("x"),
            {},
            "Cannot load the embedding model",
        ),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], {}, "tokenizer"),
        (drop_a_tensor, {}, "lacks 1 of its tensors"),
        (lambda folder: None, {"embeddings_revision": "main"}, "has no revisions"),
        (lambda folder: None, {"preset": "paper"}, "no embeddings stage"),
        (lambda folder: None, {"embeddings": None, "embeddings_revision": "main"}, "has no effect"),
        (lambda folder: None, {"embeddings": ""}, "Cannot load the embedding model"),
    ],
)
def test_a_bad_model_stops_the_fit_before_any_training(base, tmp_path, damage, options, message):
    damage(folder := shutil.copytree(base, tmp_path / "model"))
    notes = []
    with pytest.raises(InputError, match=message):
        fit_filter(LABELS, tmp_path / "out", 0.1, progress=notes.append, **{"embeddings": folder} | options)
    assert not notes


@pytest.mark.slow
def test_a_hub_model_is_pinned_and_two_workers_need_neither_the_network_nor_its_cache(tmp_path, monkeypatch):
    from huggingface_hub import model_info

    fitted = fit_filter(LABELS, tmp_path / "filter", 0.1, embeddings=EXAMPLE)
    assert load_filter(tmp_path / "filter").summary["embeddings"]["commit"] == model_info(EXAMPLE).sha
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    apply.apply_filter(
        tmp_path / "filter", write_labelled(tmp_path / "c.jsonl", FRESH), tmp_path / "out", workers=2
    )
    lines = [line for file in (tmp_path / "out" / "kept").iterdir() for line in file.read_text().splitlines()]
    kept = [text for text, reason in zip(TEXTS, fitted.reasons(TEXTS), strict=True) if reason is None]
    assert sorted(json.loads(line)["text"] for line in lines) == sorted(kept)
