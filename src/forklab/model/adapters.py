"""Merging an adapter that peft saved into its base."""

import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from forklab.errors import InputError, require
from forklab.model.parts import record_tie
from forklab.model.tensors import name_some
from forklab.text.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFiles

_CLASSIFIER_HEAD = re.compile(r"\.(score|classifier|out_proj)\.weight$")


def adapter_labels(adapter: ModelFiles) -> int | None:
    """The number of outputs of the classifier head that the adapter brings, if it brings one."""
    shapes = _shapes(_weights_file(adapter))
    return next((shape[0] for name, shape in shapes.items() if _CLASSIFIER_HEAD.search(name)), None)


def merge_adapter(model: Any, adapter: ModelFiles) -> Any:
    """Rows that the adapter adds to the embeddings are NaN unless it holds their values."""
    peft, file = require("peft", "lora"), _weights_file(adapter)
    adapter.find(ADAPTER_CONFIG)
    config = peft.PeftConfig.from_pretrained(str(file.parent))
    if config.is_prompt_learning:
        raise InputError(
            f"The adapter '{adapter.location}' is a learned prompt ({config.peft_type.value}), which cannot "
            "be merged into weights. Name a LoRA adapter or a whole model."
        )
    # peft warns of the base's name and of tied weights, which are dealt with here.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        _resize_embeddings(model, _shapes(file))
        head = model.get_output_embeddings()
        tied = head is not None and head.weight is model.get_input_embeddings().weight
        wrapped = peft.get_peft_model(model, config)
        report = wrapped.load_adapter(str(file.parent), "default", torch_device="cpu")
        _check_fit(adapter, report.missing_keys, report.unexpected_keys)
        if tied:  # An update that is merged into one of the two would otherwise reach both.
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model = wrapped.merge_and_unload().requires_grad_(True)
    if tied:
        head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
        if torch.equal(head.weight, embeddings.weight):
            head.weight = embeddings.weight
        record_tie(model)
    return model


def _weights_file(adapter: ModelFiles) -> Path:
    if not (file := adapter.find(ADAPTER_WEIGHTS)):
        raise InputError(
            f"The adapter '{adapter.location}' has no {ADAPTER_WEIGHTS}, and forklab loads no pickle. "
            "Save it again with peft's `save_pretrained`."
        )
    return file


def _shapes(file: Path) -> dict[str, list[int]]:
    with safe_open(file, "pt") as tensors:
        return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118


def _resize_embeddings(model: Any, shapes: dict[str, list[int]]) -> None:
    """To the size of the table in the adapter, which peft saves when tokens were added."""

    def tables() -> list[torch.nn.Module]:
        return [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table]

    names = "|".join(name.rpartition(".")[2] for name, module in model.named_modules() if module in tables())
    saved = re.compile(rf"\.({names})(\.token_adapter)?(\.base_layer)?\.weight$")
    before = len(model.get_input_embeddings().weight)
    rows = next((shape[0] for name, shape in shapes.items() if saved.search(name)), before)
    if rows != before:
        model.resize_token_embeddings(rows, mean_resizing=False)
        for table in tables():
            table.get_parameter("weight").data[before:] = torch.nan


def _check_fit(adapter: ModelFiles, missing: Collection[str], unused: Collection[str]) -> None:
    if missing or unused:
        problem = f"lacks {name_some(missing)}" if missing else f"has no place for {name_some(unused)}"
        raise InputError(
            f"The adapter '{adapter.location}' does not fit its base: it {problem}. Check "
            f"base_model_name_or_path and target_modules in its {ADAPTER_CONFIG}."
        )
