"""Low-rank adapters, through peft."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.pytorch_utils import Conv1D

from forklab.errors import InputError, require, suggest
from forklab.model.load import language_model_class
from forklab.study.training import Lora
from forklab.text.render import Renderer

# A row of the head counts as untrained if it is this close to another row, as a share of the rows' spread.
# <|im_end|> is at 0.02 in SmolLM2-135M, and at 0.19 in its instruct version.
_UNTRAINED_WITHIN = 0.06


def add_lora(model: Any, lora: Lora, seed: int, tokens: Sequence[int] = ()) -> Any:
    """Changes the model in place, and returns the wrapper that can merge the adapters into it.

    The rows of `tokens` in the head and the embeddings train too.
    """
    peft = require("peft", "lora")
    _check_modules(lora, model)
    config = peft.LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=list(lora.modules) or "all-linear",
        exclude_modules=_wrapped_namesakes(lora, model) or None,
        trainable_token_indices={name: list(tokens) for name in _tables(model)} if tokens else None,
    )
    head = model.get_output_embeddings()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        adapted = peft.get_peft_model(model, config).eval()
    if tokens:  # A scorer reads the head's weight and bias, and peft's wrapper passes on only the weight.
        model.get_output_embeddings().bias = head.bias
    return adapted


def untrained_tokens(model: Any, renderer: Renderer) -> list[int]:
    """If the model never trained the token that ends a reply: that one, and the template's other such tokens.

    Tokens that never occur get the same gradient, so their rows of the head end up alike, or stay at the
    zero or the mean that they were given. No change to the blocks can then make one likelier than the rest.
    """
    head_VD = model.get_output_embeddings().weight.detach()
    mean, spread = head_VD.mean(0), head_VD.var(0).sum().sqrt()

    def is_untrained(token: int) -> bool:
        distances = torch.cdist(head_VD[token][None], head_VD)[0]
        distances[token] = min(head_VD[token].norm(), (head_VD[token] - mean).norm())
        return bool(distances.min() < _UNTRAINED_WITHIN * spread)

    if not is_untrained(renderer.stop):
        return []
    template, added = renderer.tokenizer.get_chat_template(), renderer.tokenizer.added_tokens_decoder
    others = (id for id, token in added.items() if token.content.strip() and token.content in template)
    return sorted({renderer.stop, *filter(is_untrained, others)})


def _tables(model: Any) -> list[str]:
    """The names of the embeddings and the head. peft follows a tie from the embeddings by itself."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embeddings] if head.weight is embeddings.weight else [embeddings, head]
    return [name for name, module in model.named_modules() if module in tables]


def _wrapped_namesakes(lora: Lora, model: Any) -> list[str]:
    """Modules that only share a name with a layer, as in Gemma 4's vision tower. peft would fail on them."""
    return [
        name
        for name, module in model.named_modules()
        if name.rpartition(".")[2] in lora.modules and not isinstance(module, torch.nn.Linear | Conv1D)
    ]


def check_lora(lora: Lora, config: dict[str, Any]) -> None:
    """Before any training, on a model without weights."""
    require("peft", "lora")
    if lora.modules and config.get("model_type") in CONFIG_MAPPING:
        settings = AutoConfig.for_model(**config)
        with torch.device("meta"):
            _check_modules(lora, language_model_class(settings).from_config(settings))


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
