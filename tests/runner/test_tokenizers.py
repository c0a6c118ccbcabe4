"""Arms with different tokenizers are compared per byte. Weights are checked before training."""

import numpy as np
import pytest
from support.models import save_tiny
from support.studies import compute, tiny_study

from forklab.errors import InputError
from forklab.runner.api import plan
from forklab.runner.collect import collect
from forklab.stats.results import summarise

ARMS = {"bytes": {}, "slow": {"only": {"lr": 1e-3}}, "bpe": {"base": {"tokenizer": {"vocab_size": 290}}}}
EVALS = {
    "text": {"kind": "loss", "data": "safety", "every": {"only": 1}},
    "again": {"kind": "loss", "data": "web", "better": "higher"},
    "drift": {"kind": "kl", "data": "safety", "every": {"only": 1}},
}


def study(folder, contrast, arms=ARMS, **sections):
    stage = {"kind": "pretrain", "data": "web", "steps": 1, "seq_len": 16, "batch_size": 2, "lr": 1e-2}
    contrasts = {"gap": {"kind": "difference", "eval": "text", "at": "only"} | contrast}
    parts = {"stages": {"only": stage}, "arms": arms, "evals": EVALS, "contrasts": contrasts, "seeds": [0, 1]}
    return tiny_study(folder, parts | sections)


def test_the_contrast_is_in_bits_per_byte(tmp_path):
    evals = {
        name: {"kind": spec["kind"], "data": "safety"} for name, spec in EVALS.items() if name != "again"
    }
    made = compute(study(tmp_path, {}, {name: ARMS[name] for name in ("bytes", "bpe")}, evals=evals))
    results = summarise(collect(plan(tmp_path / "study.json", store=made.store.root), {}))
    bpe, plain = (
        np.mean([row.value for row in results.metrics if (row.arm, row.metric) == (arm, "bits_per_byte")])
        for arm in ("bpe", "bytes")
    )
    (row,) = results.contrasts
    assert (row.metric, row.estimate) == ("bits_per_byte", pytest.approx(bpe - plain))
    assert [info.unlike_prompts for info in results.design.evals] == [(), (("bytes",), ("bpe",))]


@pytest.mark.parametrize(
    ("contrast", "complaint"),
    [
        ({"metric": "loss"}, "per token. Write `metric: bits_per_byte`"),
        ({"kind": "ranking", "metric": "loss"}, "per token"),
        ({"eval": "drift"}, "per token"),
        ({"margin": 0.02}, "give `margin` in that unit"),
        ({"kind": "level", "value": 2.5}, "give `value` in that unit"),
        ({"at": "only@drift=0.1"}, "cannot match"),
        ({"at": "only@train/loss=auto"}, "cannot match"),
        ({"eval": {"text": 2, "drift": 1}}, "different scales"),
        ({"eval": {"text": 2, "again": 1}}, "higher is better on again"),
        ({"eval": {"text": 2, "again": -1}}, r"gap\.eval\.again: expected greater than 0"),
        ({"eval": {"txet": 2}}, "Did you mean 'text'"),
    ],
)
def test_a_contrast_that_would_mislead_is_refused(tmp_path, contrast, complaint):
    with pytest.raises(InputError, match=complaint):
        plan(study(tmp_path, contrast), store=tmp_path / "store")


@pytest.mark.parametrize(
    "contrast",
    [{"metric": "bits_per_byte", "margin": 0.02}, {"metric": "loss", "margin": 0.02, "arm": "slow"}],
)
def test_a_margin_in_a_named_unit_is_accepted(tmp_path, contrast):
    assert plan(study(tmp_path, contrast), store=tmp_path / "store").evals.metrics["text"] == "bits_per_byte"


def test_only_the_vocabulary_of_a_saved_model_counts(tmp_path):
    for name in "ab":
        save_tiny(tmp_path / name, seed=ord(name))
    (tmp_path / "b/trainer_state.json").write_text("{}")
    (tmp_path / "b/chat_template.jinja").write_text("{{ messages[0].content }}")
    path = study(tmp_path, {}, {"a": {}, "b": {"base": {"model": "b"}}}, base={"model": "a"})
    assert plan(path, store=tmp_path / "store").evals.metrics["text"] == "loss"
    vocabulary = tmp_path / "b/tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace('"merges": [', '"merges": [["q", "z"], '))
    assert plan(path, store=tmp_path / "store").evals.metrics["text"] == "bits_per_byte"
