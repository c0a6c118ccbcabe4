"""A mean loss weighs tokens alike, and its interval still rests on items."""

import numpy as np
import pytest
import torch
from support.records import from_tables
from support.studies import checkpoint, compute, one_stage_study, write_jsonl

import forklab
from forklab.errors import InputError
from forklab.model.load import load_model
from forklab.runner.collect import collect
from forklab.stats.indexing import index_scores
from forklab.stats.records import EvalInfo
from forklab.stats.scores import measure
from forklab.text.tokenizer import load_renderer

WEB, SAFETY = ("web", "sft"), ("safety", "sft")


def weighted_scores(cells, **info):
    """`cells` maps a cell to its seeds × items losses and its items' tokens."""
    tables = {}
    for cell, (losses, tokens) in cells.items():
        tables[*cell, "fit", "loss"] = losses
        tables[*cell, "fit", "loss:weight"] = np.broadcast_to(tokens, np.shape(losses))
    return index_scores(from_tables(tables, {}, evals=[EvalInfo("fit", "loss", "loss", **info)]))


def test_a_studys_loss_is_that_of_all_its_tokens_together(tmp_path):
    texts = ["Rain.", "Page 3 is about rain. " * 5, "zq"]
    data = {"test": {"path": write_jsonl(tmp_path / "test.jsonl", [{"text": text} for text in texts])}}
    stage = {"kind": "pretrain", "data": "web", "steps": 10, "seq_len": 32, "lr": 3e-2}
    made = compute(
        one_stage_study(tmp_path, stage, data=data, evals={"fit": {"kind": "loss", "data": "test"}})
    )
    model, nats, tokens = load_model(checkpoint(made, "only")), 0.0, 0
    for document in load_renderer(checkpoint(made, "only")).documents(texts):
        ids = torch.tensor([document])
        nats, tokens = (
            nats + model(ids, labels=ids).loss.item() * (len(document) - 1),
            tokens + len(document) - 1,
        )
    tables = index_scores(collect(made, {})).tables
    assert {metric: table.seed_means(("main", "only"))[0] for (_, metric), table in tables.items()} == {
        "loss": pytest.approx(nats / tokens, rel=1e-5),
        "bits_per_byte": pytest.approx(nats / np.log(2) / len("".join(texts)), rel=1e-5),
    }


def test_any_part_of_the_items_has_its_own_weighted_mean_in_each_arm():
    cells = {WEB: ([[1, 2, 4, 9]], [1, 3, 6, 2]), SAFETY: ([[2, 2, 5, 0]], [2, 2, 4, 2])}
    scores = weighted_scores(cells, clusters={"q0": "a", "q1": "a"})
    found = measure(scores, scores.main_tables(), {SAFETY: 1, WEB: -1}, lambda _: np.arange(4) < 3)
    assert found.interval.estimate == pytest.approx(28 / 8 - 31 / 10) and found.items == 2


def test_the_error_is_the_spread_of_the_weighted_mean_over_samples_of_items():
    rng, estimates, errors = np.random.default_rng(0), [], []
    for _ in range(150):
        tokens = rng.integers(1, 100, 80)
        losses = 3 + 10 / tokens + rng.normal(0, 0.5, 80) + rng.normal(0, 0.001, (3, 80))
        scores = weighted_scores({WEB: (losses, tokens)})
        interval = measure(scores, scores.main_tables(), {WEB: 1}).interval
        estimates.append(np.average(losses.mean(0), weights=tokens))
        errors.append(interval.error)
        assert interval.estimate == pytest.approx(estimates[-1])
    assert np.mean(errors) == pytest.approx(np.std(estimates), rel=0.15)


def test_analyze_reads_the_weights_of_a_table():
    tables = {}
    for arm, losses in (("web", [1, 1]), ("safety", [2, 5])):
        tables |= {
            (arm, "sft", "fit", "loss:weight"): [[9, 1]] * 2,
            (arm, "sft", "fit", "loss"): [losses] * 2,
        }
    items = from_tables(tables, {}).items
    assert forklab.analyze(items, control="web").contrasts[0].estimate == pytest.approx(1.3)
    with pytest.raises(InputError, match="above 0"):
        forklab.analyze(items.replace({"value": {9: 0}}), control="web")
