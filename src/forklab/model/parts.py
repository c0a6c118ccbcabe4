"""The parts of a loaded model: its language model, its blocks, and the tie between head and embeddings."""

from typing import Any

import torch


def is_multimodal(config: Any) -> bool:
    return getattr(config, "text_config", None) is not None


def blocks_of(model: Any) -> torch.nn.ModuleList:
    language_model = model.get_decoder() if is_multimodal(model.config) else model
    stacks = (module for module in language_model.modules() if isinstance(module, torch.nn.ModuleList))
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()))


def freeze_other_modalities(model: Any) -> None:
    """Text gives a vision or audio tower no gradient, and DDP would wait for one."""
    if is_multimodal(model.config):
        for_text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
        for weight in set(model.parameters()) - for_text:
            weight.requires_grad_(False)


def record_tie(model: Any) -> None:
    """Makes the config say whether head and embeddings are one tensor, so that they are loaded as saved."""
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
