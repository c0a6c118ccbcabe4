import subprocess

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import save_tiny, tiny_model
from transformers import AutoModelForCausalLM

from forklab.errors import InputError
from forklab.model.load import load_model
from forklab.model.pickled import convert, refuse_pickled
from forklab.model.weights import relative_norm, squared_changes
from forklab.text.tokenizer import load_tokenizer


def test_a_missing_tensor_is_an_error(tmp_path):
    tensors = load_file(save_tiny(tmp_path) / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        load_model(tmp_path)


def pickled(folder, without=None):
    weights = AutoModelForCausalLM.from_pretrained(save_tiny(folder)).state_dict()
    (folder / "model.safetensors").unlink()
    torch.save({name: w for name, w in weights.items() if name != without}, folder / "pytorch_model.bin")
    return weights


def test_pickled_weights_are_refused_with_a_command_that_converts_them(tmp_path):
    folder = tmp_path / 'it\'s $(a) "model"'
    weights = pickled(folder)
    before = {file: file.read_bytes() for file in folder.iterdir()}
    with pytest.raises(InputError, match="only pickled weights") as refusal:
        load_model(folder)
    subprocess.run(str(refusal.value).splitlines()[1], shell=True, check=True)
    torch.testing.assert_close(load_model(folder).state_dict(), weights, rtol=0, atol=0)
    assert {file: file.read_bytes() for file in before} == before


def test_pickled_weights_that_lack_a_tensor_are_not_converted(tmp_path):
    pickled(tmp_path, without="lm_head.weight")
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        convert(tmp_path)


def test_a_pickled_model_on_the_hub_is_downloaded_at_its_revision(monkeypatch):
    info = huggingface_hub.ModelInfo(id="a/b", siblings=[{"rfilename": "pytorch_model.bin.index.json"}])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    with pytest.raises(InputError, match=r"b-safetensors'? --download a/b --revision 'v 1'"):
        refuse_pickled("a/b", "v 1")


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
