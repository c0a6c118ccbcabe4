"""A model's size and context, from its config alone. Nothing here imports torch."""

from typing import Any

from forklab.study.base import Architecture

# A reply with no `max_new_tokens` is cut here, because some models never stop.
REPLY_CAP = 4096
LEAST_ROOM = 32  # The tokens that a prompt must leave for a reply that has no limit.
_UNGATED_MLP = ("gpt2", "gpt_neox", "gpt_neo", "gptj", "opt", "phi", "bloom", "falcon")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# A config without these gets transformers' defaults, which cannot be read without torch.
_SIZES_NEEDED = {
    "mixtral": ("num_experts_per_tok",),
    "gpt_oss": ("num_experts_per_tok",),
    "flex_olmo": ("num_experts_per_tok",),
    "qwen2_moe": ("moe_intermediate_size", "shared_expert_intermediate_size"),
    "qwen3_moe": ("moe_intermediate_size",),
    "glm4_moe": ("moe_intermediate_size", "n_shared_experts", "first_k_dense_replace"),
    "deepseek_v2": ("moe_intermediate_size", "n_shared_experts", "kv_lora_rank"),
    "deepseek_v3": ("moe_intermediate_size", "n_shared_experts", "kv_lora_rank", "first_k_dense_replace"),
}


def reply_room(prompt_tokens: int, context: int | None, cap: int = REPLY_CAP) -> int:
    """The most tokens of a reply that has no limit of its own. The model never reads the last one."""
    return min(cap, context - prompt_tokens + 1) if context else cap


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


def estimate_parameters(config: dict[str, Any], active: bool = False) -> int | None:
    """The matrices of a transformer, which is all but a fraction of a per cent of one.

    Of a mixture of experts, `active` counts only the experts that one token passes through.
    """
    config = config.get("text_config", config)
    width, layers = (
        config.get("hidden_size") or config.get("n_embd"),
        config.get("num_hidden_layers") or config.get("n_layer"),
    )
    if not (width and layers and config.get("vocab_size")) or _lacks_expert_sizes(config):
        return None
    if config.get("model_type") == "gru":
        return 6 * layers * width**2 + 2 * config["vocab_size"] * width
    matrices = 2 if config.get("model_type") in _UNGATED_MLP else 3
    mlp_width, sparse = config.get("intermediate_size") or 4 * width, _sparse_layers(config, layers)
    mlps = (layers - sparse) * matrices * width * mlp_width
    if sparse:
        experts, expert_width = _experts(config), config.get("moe_intermediate_size") or mlp_width
        counted = config["num_experts_per_tok"] if active else experts
        shared = (
            config.get("shared_expert_intermediate_size")
            or config.get("shared_intermediate_size")
            or (config.get("n_shared_experts") or 0) * expert_width
        )
        mlps += sparse * width * (matrices * (counted * expert_width + shared) + experts)  # With the router.
    embeddings = (1 if config.get("tie_word_embeddings", True) else 2) * config["vocab_size"] * width
    return layers * _attention(config, width) + mlps + embeddings


def active_parameters(config: dict[str, Any], parameters: int) -> int:
    """How many of a model's parameters work on each token. FLOPs follow these, and memory follows all."""
    active, whole = estimate_parameters(config, active=True), estimate_parameters(config)
    return parameters * active // whole if active and whole else parameters


def _attention(config: dict[str, Any], width: int) -> int:
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    if rank := config.get("kv_lora_rank"):  # DeepSeek's latent attention.
        plain, rotary = config.get("qk_nope_head_dim", 128), config.get("qk_rope_head_dim", 64)
        value, query_rank = config.get("v_head_dim", 128), config.get("q_lora_rank")
        queries = heads * (plain + rotary)
        query = query_rank * (width + queries) if query_rank else width * queries
        return query + width * (rank + rotary) + rank * heads * (plain + value) + heads * value * width
    head_width = config.get("head_dim") or width // heads
    return 2 * width * head_width * (heads + (config.get("num_key_value_heads") or heads))


def _experts(config: dict[str, Any]) -> int:
    """0 for a dense model, and for one whose config describes its experts in some other way."""
    count = next((config[name] for name in _EXPERT_COUNTS if config.get(name)), 0)
    return count if isinstance(count, int) and config.get("num_experts_per_tok") else 0


def _lacks_expert_sizes(config: dict[str, Any]) -> bool:
    family = config.get("model_type") or ""
    if not ("moe" in family or family in _SIZES_NEEDED or any(map(config.get, _EXPERT_COUNTS))):
        return False
    return not _experts(config) or any(name not in config for name in _SIZES_NEEDED.get(family, ()))


def _sparse_layers(config: dict[str, Any], layers: int) -> int:
    if not _experts(config):
        return 0
    step, dense = config.get("decoder_sparse_step") or 1, config.get("mlp_only_layers") or ()
    first = config.get("first_k_dense_replace") or 0
    return sum((layer + 1) % step == 0 and layer not in dense for layer in range(first, layers))
