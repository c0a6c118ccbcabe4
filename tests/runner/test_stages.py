"""Whole stages through the store: every architecture, resume, snapshots and pairing."""

import math
import shutil

import pytest
import torch
from support.models import FAMILIES, save_tiny
from support.studies import checkpoint, compute, one_stage_study, step_log, tiny_study, weights
from transformers import AutoModelForCausalLM, AutoTokenizer

from forklab.train import loop

REWARD = "def reward(prompt, completion, row):\n    return len(completion)\n"
GRPO = {"kind": "grpo", "data": "asks", "reward": "mine.py:reward", "group_size": 3, "max_new_tokens": 3}
STAGES = {
    "pretrain": {"kind": "pretrain", "data": {"web": 1, "safety": 1}, "seq_len": 32},
    "sft": {"kind": "sft", "data": "chats"},
    "lora": {"kind": "sft", "data": "chats", "lora": {"rank": 2}},
    "dpo": {"kind": "dpo", "data": "pairs"},
    "grpo": GRPO | {"updates_per_rollout": 2},
}
LENGTH = {"steps": 7, "batch_size": 3, "lr": 1e-2, "schedule": "cosine", "checkpoint_every": 1}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_trains_to_an_ordinary_folder(tmp_path, family):
    save_tiny(tmp_path / "model", family)
    (tmp_path / "mine.py").write_text(REWARD)
    rl = GRPO | {"steps": 1, "batch_size": 2, "lr": 1e-2}
    alone = {"arms": {}, "evals": {}, "contrasts": {}}
    made = compute(tiny_study(tmp_path, alone, base="model", stages={"rl": rl}))
    assert len({weights(made, stage) for stage in ("base", "window", "sft", "dpo", "rl")}) == 5
    assert step_log(made, "window")[-1]["loss"] < step_log(made, "window")[0]["loss"]
    assert step_log(made, "dpo")[0]["loss"] == pytest.approx(
        math.log(2), abs=1e-7
    )  # so its reference is `sft`
    model = AutoModelForCausalLM.from_pretrained(checkpoint(made, "rl"))
    chat = AutoTokenizer.from_pretrained(checkpoint(made, "rl")).apply_chat_template(
        [{"role": "user", "content": "Hi"}], return_tensors="pt"
    )
    assert model.config.model_type == family and torch.isfinite(model(**chat).logits).all()


@pytest.mark.parametrize(("name", "damaged"), [*((name, False) for name in STAGES), ("sft", True)])
def test_an_interrupted_stage_resumes_to_the_same_bytes(tmp_path, monkeypatch, name, damaged):
    """In the second pass, with dropout in the config, and between two updates on one rollout."""
    save_tiny(tmp_path / "model", attention_dropout=0.5)
    (tmp_path / "mine.py").write_text(REWARD)
    study = one_stage_study(tmp_path, STAGES[name] | LENGTH, base="model")
    whole, accumulate, steps = compute(study, tmp_path / "whole"), loop.accumulate, []

    def counted(*arguments):
        steps.append(None)
        if len(steps) == 6:
            raise KeyboardInterrupt
        return accumulate(*arguments)

    monkeypatch.setattr(loop, "accumulate", counted)
    with pytest.raises(KeyboardInterrupt):
        compute(study)
    if damaged:
        (state,) = (tmp_path / "store").glob("work/*/checkpoints/*/state.safetensors")
        state.write_bytes(state.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    resumed = compute(study)
    assert len(steps) - 6 == (7 if damaged else 3 if name == "grpo" else 2)
    assert weights(resumed, "only") == weights(whole, "only")
    assert step_log(resumed, "only") == step_log(whole, "only")


def test_a_snapshot_is_the_shorter_run_whether_taken_on_the_way_or_replayed(tmp_path):
    stage = {"kind": "sft", "data": "chats", "steps": 5, "batch_size": 2, "lr": 1e-2}
    study = one_stage_study(tmp_path, stage)
    short = compute(study, set={"only.steps": 2})
    compute(study)
    during = {"evals": {"loss": {"kind": "loss", "data": "web", "every": {"only": 2}}}}
    for store in ("store", "fresh"):
        made = compute(study, tmp_path / store, set=during)
        assert [cell.stage for cell in made.evals.cells] == ["only@0", "only@2", "only@4", "only"]
        snapshot = made.nodes[made.evals.cells[1].key].inputs["model"]
        assert (made.store.path(snapshot) / "model.safetensors").read_bytes() == weights(short, "only")


def test_arms_are_paired_seeds_are_not_and_a_cached_prefix_changes_nothing(tmp_path):
    study = tiny_study(tmp_path, {"evals": {}, "contrasts": {}}, seeds=[0, 1])
    shutil.copy(tmp_path / "web.jsonl", tmp_path / "copy.jsonl")
    with (tmp_path / "copy.jsonl").open("a") as file:
        file.write("\n")  # other bytes and so another key, for the same rows
    twin = {"data.copy": {"path": "copy.jsonl"}, "arms.twin": {"window": {"data": "copy"}}}
    made = compute(study, set=twin)

    def rows(arm, seed):
        return [entry["rows"] for entry in step_log(made, "sft", arm, seed)]

    assert rows(0, 0) == rows(1, 0) != rows(0, 1)
    assert checkpoint(made, "dpo", 2) != checkpoint(made, "dpo", 0)
    assert weights(made, "dpo", 2) == weights(made, "dpo", 0) != weights(made, "dpo", 1)
    alone = {"arms": {"safety": {"window": {"data": "safety"}}}, "seeds": [1]}
    compute(study, tmp_path / "other", set=alone | {"dpo.lr": 0.5})
    assert weights(compute(study, tmp_path / "other", set=alone), "dpo", 0, 1) == weights(made, "dpo", 1, 1)
