"""Checkpoints with spare tensors, quantised weights, other modalities, or another's weights."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.hub_server import serving_hub
from support.models import logprobs_alone, random_groups, save_multimodal, save_tiny, tiny_model, tiny_scorer
from support.studies import checkpoint, compute, run_tiny, study_of
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from forklab import plan
from forklab.errors import InputError
from forklab.model.device import Compute
from forklab.model.load import load_model
from forklab.model.sample import Sampling, sample
from forklab.model.scorer import Scorer
from forklab.train.learner import Learner
from forklab.train.objectives.sft import SftStage

TOKENS = torch.tensor([[5, 9, 40, 2, 77]])
SFT = {"kind": "sft", "data": "chats", "steps": 2, "lr": 1e-2}


def rewrite(folder, tensors=None, **config):
    """A tensor of None is removed."""
    changed = load_file(folder / "model.safetensors") | (tensors or {})
    save_file(
        {n: t for n, t in changed.items() if t is not None}, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def greedy_alone(model, prompt, steps):
    tokens = list(prompt)
    for _ in range(steps):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def assert_like_the_plain_model(scorer, plain):
    groups, prompts = random_groups(), [[5, 9, 40, 2, 77, 8], [7, 3]]
    with torch.no_grad():
        torch.testing.assert_close(
            scorer.logprobs(groups), logprobs_alone(plain, groups), atol=1e-4, rtol=1e-4
        )
        expected = [greedy_alone(plain, prompt, 6) for prompt in prompts]
    assert [each.tokens for each in sample(scorer, prompts, Sampling(6, ()))] == expected


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.mlp.up_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.mlp.up_proj.weight",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_would_change_the_model_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=name):
        load_model(rewrite(save_tiny(tmp_path), {name: torch.ones(4)}))


@pytest.mark.parametrize(
    ("family", "name", "named"),
    [
        ("gpt2", "transformer.h.0.attn.masked_bias", False),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("llama", "v_head.summary.weight", True),
        ("llama", "model.layers.0.mlp.up_proj.bias", True),
    ],
)
def test_a_tensor_that_changes_nothing_is_left_out(tmp_path, caplog, family, name, named):
    spare = torch.zeros(4) if name.endswith(".bias") else torch.ones(4)
    loaded = load_model(rewrite(save_tiny(tmp_path, family), {name: spare}))
    assert torch.equal(loaded(TOKENS).logits, tiny_model(family)(TOKENS).logits)
    assert (name in caplog.text) == named


def test_a_head_of_its_own_is_kept_although_the_config_ties_it(tmp_path):
    rewrite(save_tiny(tmp_path / "base"), tie_word_embeddings=True)
    stored = AutoModelForCausalLM.from_pretrained(checkpoint(compute(study_of(tmp_path, "base")), "base"))
    assert torch.equal(stored(TOKENS).logits, tiny_model()(TOKENS).logits)


def test_a_published_stage_is_refused_before_anything_trains(tmp_path):
    save_tiny(tmp_path / "base")
    rewrite(save_tiny(tmp_path / "tuned"), num_hidden_layers=1)
    study = study_of(tmp_path, "base", stages={"sft": SFT, "late": {"kind": "published", "model": "tuned"}})
    with pytest.raises(InputError, match=r"model\.layers\.1\."):
        run_tiny(study)
    assert not list(tmp_path.glob("store/nodes/stage-*"))


def test_fp8_weights_are_dequantised_and_train(tmp_path):
    base, expected, tensors = save_tiny(tmp_path / "base"), {}, {}
    for name, weight in load_file(base / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            tensors[name] = (weight * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full([size // 16 for size in weight.shape], 1 / 64)
            expected[name] = tensors[name].float() / 64
    rewrite(base, tensors, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    made = compute(study_of(tmp_path, "base"))
    before, after = (load_file(checkpoint(made, stage) / "model.safetensors") for stage in ("base", "only"))
    assert all(torch.equal(before[name], weight) for name, weight in expected.items())
    assert not any(torch.equal(after[name], weight) for name, weight in expected.items())
    assert "quantization_config" not in (checkpoint(made, "only") / "config.json").read_text()


def test_mxfp4_experts_are_dequantised_and_train(tmp_path):
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size": 32}
    base, expected, tensors = save_tiny(tmp_path / "base", "gpt_oss", **sizes), {}, {}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # Four bits hold one of these and a sign.
    for name, weight in load_file(base / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes = torch.randint(16, weight.mT.shape)
            blocks = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)[..., None, :]
            scales = torch.full(blocks.shape[:-1], 127 - 5, dtype=torch.uint8)
            tensors |= {name: None, f"{name}_blocks": blocks.contiguous(), f"{name}_scales": scales}
            expected[name] = torch.cat([values, -values])[codes].mT / 2**5
    rewrite(base, tensors, quantization_config={"quant_method": "mxfp4"})
    made = compute(study_of(tmp_path, "base"))
    before, after = (load_file(checkpoint(made, stage) / "model.safetensors") for stage in ("base", "only"))
    assert len(expected) == 4
    torch.testing.assert_close({name: before[name] for name in expected}, expected, rtol=0, atol=0)
    assert not any(torch.equal(after[name], weight) for name, weight in expected.items())


@pytest.mark.parametrize(
    ("base", "stage"), [("gptq", SFT), ("plain", {"kind": "published", "model": "gptq"})]
)
def test_weights_that_cannot_be_dequantised_are_refused_by_the_plan(tmp_path, base, stage):
    save_tiny(tmp_path / "plain")
    rewrite(save_tiny(tmp_path / "gptq"), quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(InputError, match="quantised with gptq"):
        plan(study_of(tmp_path, base, stage), store=tmp_path / "store")


@pytest.mark.parametrize("settings", [{}, {"lora": {"modules": ["q_proj"]}}, {"lora": {}}, {"train": "head"}])
@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3"])
def test_a_multimodal_model_trains_on_text_and_stays_whole(tmp_path, family, settings):
    original = save_multimodal(tmp_path / "base", family)
    learner = Learner(tmp_path / "base", SftStage(**SFT | settings), Compute())
    assert_like_the_plain_model(learner.policy, original)
    assert learner.policy.blocks is learner.policy.model.model.language_model.layers
    learner.policy.cross_entropy(random_groups()).backward()
    assert all(weight.grad is not None for weight in learner.weights().values())  # DDP waits for each.

    folder = checkpoint(compute(study_of(tmp_path, "base", SFT | settings)), "only")
    trained = AutoModelForImageTextToText.from_pretrained(folder)
    assert_like_the_plain_model(Scorer(load_model(folder), Compute()), trained)
    assert not torch.equal(trained(TOKENS).logits, original(TOKENS).logits)
    torch.testing.assert_close(
        trained.model.vision_tower.state_dict(), original.model.vision_tower.state_dict(), rtol=0, atol=0
    )
    assert (folder / "processor_config.json").read_text() == '{"image_seq_length": 4}'


def test_gemma_4_starts_from_random_weights():
    sizes = {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 4}
    assert_like_the_plain_model(tiny_scorer("gemma4_text", **sizes), tiny_model("gemma4_text", **sizes))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Three commits, of which the last two hold the same weights."""
    branches = {f"step{step}": save_tiny(tmp_path / f"step{step}", seed=step) for step in (0, 1)}
    branches["step2"] = shutil.copytree(branches["step1"], tmp_path / "step2")
    with serving_hub({"lab/model": branches}, digests=True) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield lambda *given, **changes: plan(study_of(tmp_path, *given, **changes), store=tmp_path / "store")


def test_revisions_with_the_same_weights_are_not_compared(hub, caplog):
    def arms(*steps):
        return {f"at{n}": {"base": {"revision": f"step{n}", "tokens_seen": 1 + n}} for n in steps}

    base = {"model": "lab/model", "revision": "step0"}
    hub(base, arms=arms(0, 1))
    assert "same weights" not in caplog.text
    with pytest.raises(InputError, match=r"'step1' and 'lab/model' at 'step2' hold the same weights"):
        hub(base, arms=arms(0, 1, 2))
    with pytest.raises(InputError, match="hold the same weights"):
        hub(base, {"kind": "published", **base}, sweep={"only.revision": ["step1", "step2"]})
    with pytest.raises(InputError, match="seeds 1 and 2 get the same model"):
        hub(base | {"revision": "step{seed}"}, seeds=[0, 1, 2])
    hub(base, arms=arms(1) | {"faster": arms(2)["at2"] | {"only": {"lr": 0.1}}})
    assert "same weights" in caplog.text
