"""Low-rank adapters, through peft."""

from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from forklab.errors import InputError, require, suggest
from forklab.study.training import Lora


def add_lora(model: Any, lora: Lora, seed: int) -> Any:
    """Changes the model in place, and returns the wrapper that can merge the adapters into it."""
    peft = require("peft", "lora")
    _check_modules(lora, model)
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.modules) or "all-linear"
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return peft.get_peft_model(model, config).eval()


def check_lora(lora: Lora, config: dict[str, Any]) -> None:
    """Before any training, on a model without weights."""
    require("peft", "lora")
    if lora.modules and config.get("model_type") in CONFIG_MAPPING:
        with torch.device("meta"):
            _check_modules(lora, AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)))


def _check_modules(lora: Lora, model: Any) -> None:
    # peft passes over a name that matches nothing, as long as another matches.
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    ]
    for wanted in lora.modules:
        if not any(f".{name}".endswith(f".{wanted}") for name in layers):
            known = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise InputError(f"lora.modules: the blocks have no layer '{wanted}'. {suggest(wanted, known)}")
