"""A model's size and context, from its config alone. Nothing here imports torch."""

from typing import Any

from forklab.study.base import Architecture

_UNGATED_MLP = ("gpt2", "gpt_neox", "gpt_neo", "gptj", "opt", "phi", "bloom", "falcon")


def context_length(config: dict[str, Any]) -> int | None:
    config = config.get("text_config", config)
    return config.get("max_position_embeddings") or config.get("n_positions")


def rope_switches(config: dict[str, Any]) -> tuple[int, ...]:
    """The lengths beyond which every position of a sequence gets other rotary embeddings, as in LongRoPE.

    Dynamic scaling has none, because it starts beyond the context, and no sequence may be that long.
    """
    config = config.get("text_config", config)
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    name, lengths = "original_max_position_embeddings", set()
    # A model may have settings for each type of layer. Older files give LongRoPE other names, such as `su`.
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if "long_factor" in settings or "long_mscale" in settings:
            default = 4096 if config.get("model_type") in ("phi3", "phi4_multimodal") else None
            lengths |= {settings.get(name), config.get(name, default)}
    context = context_length(config)
    return tuple(sorted(length for length in lengths if length and (not context or length < context)))


def crosses_rope_switch(config: dict[str, Any], longest: int | None) -> bool:
    """Whether a batch of sequences of up to `longest` tokens can mix two sets of rotary embeddings.

    `longest` counts a prompt and its reply together. None is as long as the context allows.
    """
    return any(longest is None or longest > switch for switch in rope_switches(config))


def config_of(architecture: Architecture, vocab_size: int) -> dict[str, Any]:
    return {
        "model_type": architecture.architecture,
        "num_hidden_layers": architecture.layers,
        "hidden_size": architecture.width,
        "num_attention_heads": architecture.heads,
        "intermediate_size": architecture.mlp_width,
        "max_position_embeddings": architecture.context,
        "tie_word_embeddings": architecture.tie_embeddings,
        "vocab_size": vocab_size,
    } | architecture.config


def estimate_parameters(config: dict[str, Any]) -> int | None:
    """The matrices of a dense transformer, which is all but a fraction of a per cent of one."""
    config = config.get("text_config", config)
    width, layers = (
        config.get("hidden_size") or config.get("n_embd"),
        config.get("num_hidden_layers") or config.get("n_layer"),
    )
    if not (width and layers and config.get("vocab_size")):
        return None
    if config.get("model_type") == "gru":
        return 6 * layers * width**2 + 2 * config["vocab_size"] * width
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    head_width = config.get("head_dim") or width // heads
    attention = 2 * width * head_width * (heads + (config.get("num_key_value_heads") or heads))
    matrices = 2 if config.get("model_type") in _UNGATED_MLP else 3
    mlp = matrices * width * (config.get("intermediate_size") or 4 * width)
    embeddings = (1 if config.get("tie_word_embeddings", True) else 2) * config["vocab_size"] * width
    return layers * (attention + mlp) + embeddings
