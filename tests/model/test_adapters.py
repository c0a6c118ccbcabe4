"""Adapters that peft saved, wherever a model enters, against peft's own unmerged forward pass."""

import json
import sys

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.hub_server import serving_hub
from support.models import save_tiny, tiny_model, tiny_renderer
from support.studies import checkpoint, compute, study_of
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from forklab import plan
from forklab.errors import InputError
from forklab.evals.judges.classifier import RewardModelJudge
from forklab.model.load import load_model, save_model
from forklab.text.tokenizer import load_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TOKENS = torch.tensor([[5, 9, 40, 2, 77]])


def logits(model):
    return model(TOKENS).logits.detach()


def adapt(model, folder, base, **settings):
    """Saves an adapter whose every trained tensor has moved, and returns the model with it unmerged."""
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"]} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    for weight in adapted.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(folder, save_embedding_layers=model.config.vocab_size != tiny_model().vocab_size)
    edit(folder, base_model_name_or_path=str(base))
    return adapted


def edit(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def base_key(study):
    return plan(study, store=study.parent / "store").arms[0].checkpoints[0]["base"]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True, "use_rslora": True},
        {"target_modules": ["embed_tokens", "q_proj"]},
        {"modules_to_save": ["lm_head", "norm"]},
        {"trainable_token_indices": [5, 9]},
    ],
)
def test_an_adapter_is_merged_and_stays_so_when_saved(tmp_path, settings, tied):
    base = save_tiny(tmp_path / "base", tied=tied)
    expected = logits(adapt(tiny_model(tied=tied), tmp_path / "adapter", base, **settings))
    save_model(load_model(tmp_path / "adapter"), tiny_renderer(), tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), expected, atol=1e-5, rtol=1e-4)
    assert merged.num_parameters(only_trainable=True) == load_model(tmp_path / "adapter").num_parameters(True)


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_of_an_adapter_with_new_tokens_is_a_base_whose_key_follows_the_lowest(tmp_path, tied):
    save_tiny(tmp_path / "model", tied=tied)
    model = adapt(tiny_model(tied=tied), tmp_path / "runs" / "first", "model").merge_and_unload()
    tokenizer = tiny_renderer(extra_tokens=["<|new|>"]).tokenizer
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    expected = logits(adapt(model, tmp_path / "runs" / "second", "first"))
    tokenizer.save_pretrained(tmp_path / "runs" / "second")
    study = study_of(tmp_path, "runs/second")
    stored = checkpoint(compute(study), "base")
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(stored)), expected)
    assert "<|new|>" in load_tokenizer(stored).get_vocab()
    save_tiny(tmp_path / "model", tied=tied, seed=1)
    assert base_key(study) != stored.name


def test_a_base_on_the_hub_stays_at_its_pinned_commit(tmp_path, monkeypatch):
    branches = {"main": save_tiny(tmp_path / "old")}
    expected = logits(adapt(tiny_model(), tmp_path / "adapter", "lab/base"))
    with serving_hub({"lab/base": branches, "lab/tuned": {"main": tmp_path / "adapter"}}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        study = study_of(tmp_path / "study", "lab/tuned")
        spec = plan(study, store=tmp_path / "store").arms[0].base.spec
        for name in hub.repositories:
            huggingface_hub.HfApi(endpoint=hub.url).snapshot_download(name)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (tmp_path / "cache" / "models--lab--base" / "refs" / "main").write_text("0" * 40)
    torch.testing.assert_close(logits(load_model(spec.location, spec.revision)), expected)


def test_published_and_command_stages_store_merged_adapters(tmp_path):
    expected = logits(adapt(tiny_model(), tmp_path / "adapter", save_tiny(tmp_path / "base")))
    copy = "import shutil; shutil.copytree('adapter', '{output}', dirs_exist_ok=True)"
    for stage in (
        {"kind": "published", "model": "adapter"},
        {"kind": "command", "run": [sys.executable, "-c", copy]},
    ):
        stored = checkpoint(compute(study_of(tmp_path, "base", stage)), "only")
        torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(stored)), expected)


def test_a_reward_model_may_be_an_adapter_that_brings_the_head(tmp_path):
    base = save_tiny(tmp_path / "base")
    scorer = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    expected = logits(adapt(scorer, tmp_path / "reward", base, task_type="SEQ_CLS"))
    RewardModelJudge(model=str(tmp_path / "reward")).check_tools(tmp_path)
    torch.testing.assert_close(logits(load_model(tmp_path / "reward", classifier=True)), expected)
    adapt(tiny_model(), tmp_path / "headless", base)
    with pytest.raises(InputError, match=r"score\.weight"):
        load_model(tmp_path / "headless", classifier=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": ["q_proj"]}, "no place for .*down_proj"),
        ({"target_modules": ["q_proj", "down_proj", "v_proj"]}, "lacks .*v_proj"),
        ({"r": 3}, "an adapter of"),
        ({"base_model_name_or_path": "no/such/folder"}, "an adapter of 'no/such/folder'"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "adapter"}, "rests on itself"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, changes, message):
    adapt(tiny_model(), tmp_path / "adapter", save_tiny(tmp_path / "base"))
    edit(tmp_path / "adapter", **changes)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "adapter")


def test_what_cannot_be_merged_for_certain_is_refused(tmp_path):
    base, model = save_tiny(tmp_path / "base"), tiny_model()
    model.resize_token_embeddings(model.vocab_size + 1, mean_resizing=False)
    adapt(model, tmp_path / "adapter", base)
    tensors = load_file(file := tmp_path / "adapter" / "adapter_model.safetensors")
    save_file({name: tensor for name, tensor in tensors.items() if "lm_head" not in name}, file)
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        load_model(tmp_path / "adapter")
    save_tiny(tmp_path / "adapter")
    with pytest.raises(InputError, match="both an adapter and a whole model"):
        base_key(study_of(tmp_path, "adapter"))
    prompt = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    loaded = AutoModelForCausalLM.from_pretrained(base)
    peft.get_peft_model(loaded, prompt).save_pretrained(tmp_path / "prompt")
    with pytest.raises(InputError, match="learned prompt"):
        load_model(tmp_path / "prompt")
