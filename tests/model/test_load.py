import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import save_tiny, tiny_model
from transformers import AutoModelForCausalLM

from forklab.errors import InputError
from forklab.model.load import load_model
from forklab.model.weights import relative_norm, squared_changes
from forklab.text.tokenizer import load_tokenizer


def test_a_missing_tensor_is_an_error(tmp_path):
    tensors = load_file(save_tiny(tmp_path) / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        load_model(tmp_path)


def test_pickled_weights_are_not_loaded(tmp_path):
    (save_tiny(tmp_path) / "model.safetensors").unlink()
    torch.save(tiny_model().state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        load_model(tmp_path)


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(InputError, match="tokenizer"):
        load_tokenizer(tmp_path)


def test_the_update_norm_is_relative_to_the_earlier_weights(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "before"))
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 1.25
    model.save_pretrained(tmp_path / "after")
    assert relative_norm(squared_changes(tmp_path / "before", tmp_path / "after").values()) == pytest.approx(
        0.25
    )
