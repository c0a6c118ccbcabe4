"""Loads, initialises and saves models, which are stored as ordinary Hugging Face folders."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from forklab.errors import InputError, suggest
from forklab.model.gru import GruConfig
from forklab.model.pickled import refuse_pickled
from forklab.study.base import Architecture
from forklab.text.render import Renderer


def quiet_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_model(model: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """Loads in fp32, since a small update to a bf16 weight rounds away, and never from a pickle."""
    quiet_transformers()
    try:
        loaded, report = AutoModelForCausalLM.from_pretrained(
            model,
            revision=revision,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # safetensors, json and transformers each raise their own errors.
        refuse_pickled(model, revision)
        raise InputError(
            f"Cannot load '{model}' as a causal language model with safetensors weights: {error}"
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"'{model}' lacks the tensor {missing[0]} ({len(missing)} missing in all), which would be "
            "left random. Save the whole model again."
        )
    return loaded.eval()


def init_model(architecture: Architecture, tokenizer: Any, seed: int) -> Any:
    quiet_transformers()
    model_type = architecture.architecture
    if model_type not in transformers.CONFIG_MAPPING:
        hint = suggest(model_type, ["llama", "gpt_neox", "gpt2", "olmo2", "qwen3", GruConfig.model_type])
        raise InputError(f"base.init.architecture: '{model_type}' is unknown. {hint}")
    defaults = AutoConfig.for_model(model_type)
    if unknown := [name for name in architecture.config if not hasattr(defaults, name)]:
        hint = suggest(unknown[0], defaults.to_dict())
        raise InputError(f"base.init.config: {model_type} has no '{unknown[0]}'. {hint}")
    sizes = {
        "num_hidden_layers": architecture.layers,
        "hidden_size": architecture.width,
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": architecture.heads,
        "head_dim": architecture.width // architecture.heads,
        "intermediate_size": architecture.mlp_width,
        "n_inner": architecture.mlp_width,
        "max_position_embeddings": architecture.context,
    }
    settings = {name: size for name, size in sizes.items() if hasattr(defaults, name)} | {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        # A padding index would freeze the embedding of the end-of-text token, which is also the padding.
        "pad_token_id": None,
        "tie_word_embeddings": architecture.tie_embeddings,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            config = AutoConfig.for_model(model_type, **settings | architecture.config)
            return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        except Exception as error:  # each architecture checks its config in its own way
            raise InputError(f"base.init does not describe a causal language model: {error}") from None


def save_model(model: Any, renderer: Renderer, folder: Path) -> None:
    # The base's sampling defaults do not suit the trained model, so only the special tokens are saved.
    model.generation_config = GenerationConfig(
        bos_token_id=renderer.tokenizer.bos_token_id,
        eos_token_id=sorted(renderer.stop_ids),
        pad_token_id=renderer.tokenizer.pad_token_id,
    )
    model.save_pretrained(folder)
    renderer.tokenizer.save_pretrained(folder)
