"""Loads, initialises and saves models, which are stored as ordinary Hugging Face folders."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    GenerationConfig,
)

from forklab.errors import InputError, suggest
from forklab.model.adapters import adapter_labels, merge_adapter
from forklab.model.gru import GruConfig
from forklab.model.parts import is_multimodal
from forklab.model.pickled import refuse_pickled
from forklab.model.quantised import check_dequantisable, quantisation_method
from forklab.model.tensors import check_unused, name_some
from forklab.study.base import Architecture
from forklab.text.model_files import ADAPTER_CONFIG, ModelFiles, with_bases
from forklab.text.render import Renderer

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def quiet_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_model(
    model: str | Path,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    classifier: bool = False,
    dequantise: bool = True,
    dtype: torch.dtype | str = torch.float32,
) -> Any:
    """A whole model, with any adapters merged.

    It loads in fp32, since a small update to a bf16 weight rounds away, and never from a pickle.
    """
    quiet_transformers()
    *adapters, whole = parts = with_bases(model, revision)
    with _explaining(model, whole, "a classifier" if classifier else "a causal language model"):
        config = load_config(model, revision, trust_remote_code)
        auto = AutoModelForSequenceClassification if classifier else language_model_class(config)
        load = partial(auto.from_pretrained, dtype=dtype, trust_remote_code=trust_remote_code)
        loaded, missing = _load_whole(load, whole, config, dequantise or bool(adapters))
        if adapters:
            loaded, missing = _merge_all(loaded, adapters, missing)
    if missing and classifier:
        raise InputError(
            f"'{model}' lacks {name_some(missing)}. With no trained classifier head its verdicts would be "
            "random. Name a model that was fine-tuned for classification."
        )
    if missing:
        raise InputError(
            f"'{model}' lacks {name_some(missing)}, which would be left random. Save the whole model again."
        )
    keep_processor(loaded, parts)
    return loaded.eval()


def keep_processor(model: Any, sources: list[ModelFiles]) -> None:
    """Has `save_model` write a multimodal model's processor files, from the first source that has each."""
    if is_multimodal(model.config):
        found = ((name, source.find(name)) for source in reversed(sources) for name in _PROCESSOR_FILES)
        files = {name: path.read_bytes() for name, path in found if path}
        model.processor_files = files | getattr(model, "processor_files", {})


def check_loads(model: str, revision: str | None) -> None:
    """Raises now what `load_model` would raise later. In their own type, weights are only mapped.

    It passes over what would be costly or wrong to try: quantised models, custom code, and other kinds of
    model, which a plugin may load in its own way.
    """
    whole = with_bases(model, revision)[-1]
    config = whole.read("config.json")
    if not config or "auto_map" in config or quantisation_method(config):
        return
    with _explaining(model, whole, "a model"):
        architectures = str(load_config(model, revision).architectures)
    classifier = "SequenceClassification" in architectures
    multimodal = "text_config" in config and "ConditionalGeneration" in architectures
    if classifier or multimodal or re.search("CausalLM|LMHeadModel", architectures):
        load_model(model, revision, classifier=classifier, dtype="auto")


def load_config(model: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """For an adapter it is the base's config, with the labels of any classifier head that the adapter has."""
    *adapters, whole = with_bases(model, revision)
    config = AutoConfig.from_pretrained(
        whole.location, revision=whole.revision, trust_remote_code=trust_remote_code
    )
    for adapter in reversed(adapters):
        if (adapter.read(ADAPTER_CONFIG) or {}).get("task_type") == "SEQ_CLS":
            config.architectures = ["PeftModelForSequenceClassification"]
            config.num_labels = adapter_labels(adapter) or config.num_labels
            if labels := (adapter.read("config.json") or {}).get("id2label"):
                config.id2label = {int(column): label for column, label in labels.items()}
    return config


def language_model_class(config: Any) -> Any:
    """Some models that also read images, such as Mistral 3, are not listed as causal language models."""
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if reads_images and not is_causal else AutoModelForCausalLM


def _load_whole(
    load: Callable[..., Any], files: ModelFiles, config: Any, dequantise: bool
) -> tuple[Any, set[str]]:
    """The model, and the tensors that the checkpoint lacks."""
    method = quantisation_method(config.to_dict())
    if method and dequantise:
        check_dequantisable(files.location, config.to_dict())
        for part in (config, config.get_text_config()) if method != "bitsandbytes" else ():
            if settings := getattr(part, "quantization_config", None):
                settings["dequantize"] = True
    model, report = load(
        files.location, revision=files.revision, config=config, use_safetensors=True, output_loading_info=True
    )
    check_unused(model, files, report["unexpected_keys"])
    if method == "bitsandbytes" and dequantise:
        model = model.dequantize()
    if method and not getattr(model, "is_quantized", False):
        model.float().requires_grad_(True)  # Some methods dequantise to bf16, whatever was asked for.
        vars(model.config.get_text_config()).pop("quantization_config", None)
        vars(model).pop("_weight_conversions", None)  # transformers 5.17 would quantise again as it saves.
    return model, set(report["missing_keys"])


def _merge_all(model: Any, adapters: list[ModelFiles], missing: set[str]) -> tuple[Any, set[str]]:
    """An adapter may bring what its base lacks, such as a classifier's head. NaN marks what none brought."""
    for name, weight in model.named_parameters():
        if name in missing:
            weight.data.fill_(torch.nan)
    for adapter in reversed(adapters):
        model = merge_adapter(model, adapter)
    return model, {name for name, weight in model.named_parameters() if weight.isnan().any()}


@contextmanager
def _explaining(model: str | Path, whole: ModelFiles, purpose: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # safetensors, json, peft and transformers each raise their own errors.
        refuse_pickled(*whole)
        adapter = "" if whole.location == str(model) else f", an adapter of '{whole.location}',"
        raise InputError(
            f"Cannot load '{model}'{adapter} as {purpose} with safetensors weights: {error}"
        ) from None


def init_model(architecture: Architecture, tokenizer: Any, seed: int) -> Any:
    quiet_transformers()
    model_type = architecture.architecture
    if model_type not in transformers.CONFIG_MAPPING:
        hint = suggest(model_type, ["llama", "gpt_neox", "gpt2", "olmo2", "qwen3", GruConfig.model_type])
        raise InputError(f"base.init.architecture: '{model_type}' is unknown. {hint}")
    defaults = AutoConfig.for_model(model_type)
    if defaults.is_heterogeneous:  # Gemma 4's own config raises an error for a setting that differs by layer.
        defaults = defaults.per_layer_config[0]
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
    for name, content in getattr(model, "processor_files", {}).items():
        (folder / name).write_bytes(content)
