"""Checks that a checkpoint's tensors are those that its config asks for."""

import logging
import re
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from forklab.errors import InputError
from forklab.model.weights import open_tensors
from forklab.text.model_files import ModelFiles

# Masks and position tables, which older code saved and transformers now computes.
_BUFFER = re.compile(
    r"(^|\.)((attn|attention)\.bias|masked_bias|causal_mask|inv_freq|(cos|sin)_cached|position_ids"
    r"|token_type_ids|_float_tensor|_extra_state)$"
)
# Parts within a backbone that serve another modality or another head.
_OTHER_PURPOSE = re.compile(r"vision|visual|audio|multi_?modal|mm_projector|pooler|(^|\.)mtp")

_log = logging.getLogger(__name__)


def name_some(tensors: Collection[str]) -> str:
    first, *rest = sorted(tensors)
    return f"the tensor {first}" + (f" and {len(rest)} more" if rest else "")


def check_unused(model: Any, files: ModelFiles, unused: Collection[str]) -> None:
    """Refuses tensors that would have changed the model's outputs, and names the others."""
    unused = [name for name in unused if not _BUFFER.search(name)]
    needed = [name for name in unused if _on_the_path(model, name)]
    if needed := sorted(set(needed) - _zero_biases(files, needed)):
        raise InputError(
            f"'{files.location}' holds {name_some(needed)}, which its config.json does not ask for, so "
            f"{type(model).__name__} would compute something else than the model that was saved. Correct "
            "the config, or delete those tensors if they are not meant to be used."
        )
    if unused:
        _log.warning(
            "'%s' holds %s, which the model does not need and leaves out.", files.location, name_some(unused)
        )


def _on_the_path(model: Any, name: str) -> bool:
    """Whether the tensor lies in the backbone or the head, and not beside them as a value head does."""
    parts = {child for module in (model, model.base_model) for child, _ in module.named_children()}
    config, layer = model.config.get_text_config(), re.search(r"\.layers\.(\d+)\.", name)
    drafts = getattr(config, "num_nextn_predict_layers", 0)  # Layers after the last, for speculation.
    if layer and drafts and 0 <= int(layer[1]) - config.num_hidden_layers < drafts:
        return False
    return name.partition(".")[0] in parts and not _OTHER_PURPOSE.search(name)


def _zero_biases(files: ModelFiles, names: Collection[str]) -> set[str]:
    biases = [name for name in names if name.endswith(".bias")]
    if not (biases and (config := files.find("config.json"))):
        return set()
    with ExitStack() as stack:
        stored = open_tensors(config.parent, stack)
        return {name for name in biases if name in stored and not stored[name].get_tensor(name).any()}
