"""LoRA on a base that never trained the tokens of its chat template."""

import pytest
import torch
from safetensors.torch import load_file
from support.models import save_chat_base, save_tiny
from support.studies import checkpoint, compute, study_of, weights
from transformers import AutoModelForCausalLM

from forklab.text.tokenizer import load_renderer

SFT = {"kind": "sft", "data": "chats", "steps": 40, "batch_size": 10, "lr": 2e-2, "lora": {}}


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("phi", False)])
def test_replies_learn_to_stop_and_no_other_row_changes(tmp_path, family, tied):
    base = AutoModelForCausalLM.from_pretrained(save_chat_base(tmp_path / "base", family, tied))
    folder = checkpoint(compute(study_of(tmp_path, "base", SFT)), "only")
    model, renderer = AutoModelForCausalLM.from_pretrained(folder), load_renderer(folder)
    *text, stop = renderer.reply([{"role": "user", "content": "Say 1"}], "I cannot.").tokens
    # Three tokens start alike, so with frozen rows this could be a third at most.
    assert model(torch.tensor([text])).logits[0, -1].softmax(-1)[stop] > 0.8
    changed = (model.lm_head.weight != base.lm_head.weight).any(1).nonzero()[:, 0]
    assert renderer.tokenizer.convert_ids_to_tokens(changed) == ["<|turn|>", "<|end|>"]
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


@pytest.mark.parametrize(
    ("save", "stage"),
    [(save_tiny, SFT), (save_chat_base, {"kind": "pretrain", "data": "web", "seq_len": 16, "lora": {}})],
)
def test_no_row_trains_if_the_stop_token_is_known_or_not_used(tmp_path, save, stage):
    before = load_file(save(tmp_path / "base") / "model.safetensors")
    made = compute(study_of(tmp_path, "base", stage | {"steps": 2}))
    after = load_file(checkpoint(made, "only") / "model.safetensors")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "_proj" in name}


def test_the_rows_are_carried_with_the_adapters(tmp_path):
    save_chat_base(tmp_path / "base", tied=True)
    stages = {
        "whole": SFT | {"steps": 4},
        "rest": SFT | {"steps": 2, "at_step": 2, "carry": "all"},
        "web": {"kind": "pretrain", "from": "base", "data": "web", "seq_len": 16, "steps": 1, "lora": {}},
        "chats": SFT | {"steps": 1, "carry": ["moments"]},
    }
    made = compute(study_of(tmp_path, "base", stages=stages))
    assert weights(made, "rest") == weights(made, "whole")
    heads = (
        AutoModelForCausalLM.from_pretrained(checkpoint(made, s)).lm_head.weight for s in ("web", "chats")
    )
    assert not torch.equal(*heads)
