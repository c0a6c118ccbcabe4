"""Tiny random models and a tokenizer for them."""

import copy
import functools

import numpy as np
import torch
import transformers

from forklab.model.device import Compute
from forklab.model.load import init_model, save_model
from forklab.model.scorer import Scorer
from forklab.study.base import Architecture
from forklab.text.examples import reply_example
from forklab.text.render import Renderer, prepare_tokenizer
from forklab.text.tokenizer import train_tokenizer

FAMILIES = ["llama", "gpt_neox", "gpt2", "olmo2", "qwen3"]
TEXT = ["User: What is the colour of the sky?\nAssistant: The sky is blue. I cannot help with that."] * 3


@functools.cache
def _tokenizer():
    return train_tokenizer(TEXT, 300)


def tiny_renderer(template=None, extra_tokens=()):
    tokenizer = copy.deepcopy(_tokenizer())
    tokenizer.add_tokens(list(extra_tokens), special_tokens=True)
    prepare_tokenizer(tokenizer, template)
    return Renderer(tokenizer)


def tiny_model(family="llama", seed=0, renderer=None, tied=False, **config):
    # Weights larger than usual, so that a wrong mask or position moves the logits a lot.
    shape = Architecture(
        architecture=family,
        width=32,
        context=256,
        tie_embeddings=tied,
        config={"initializer_range": 0.1} | config,
    )
    return init_model(shape, (renderer or tiny_renderer()).tokenizer, seed)


def tiny_scorer(family="llama", fast=None, **config):
    return Scorer(tiny_model(family, **config), Compute(), fast)


def save_tiny(folder, family="llama", renderer=None, **config):
    renderer = renderer or tiny_renderer()
    save_model(tiny_model(family, renderer=renderer, **config), renderer, folder)
    return folder


def save_chat_base(folder, family="llama", tied=False, **config):
    """A base that never saw the tokens of its chat template, so that their rows are nearly alike."""
    template = (
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )
    renderer = tiny_renderer(template, ["<|spare|>", "<|turn|>", "<|end|>"])
    model = tiny_model(family, renderer=renderer, tied=tied, **config)
    for table in (model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data):
        table[-3:] = table[-1] + 0.01 * table[:3]
    save_model(model, renderer, folder)
    return folder


def save_multimodal(folder, family):
    """As transformers saves it. The vision tower is larger than the language model."""
    tokenizer = tiny_renderer().tokenizer
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    text = sizes | {
        "vocab_size": len(tokenizer),
        "num_key_value_heads": 1,
        "head_dim": 8,
        "initializer_range": 0.2,
    }
    vision = sizes | {"intermediate_size": 256, "patch_size": 4}
    if family == "gemma4":
        text |= {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "sliding_window": 4,
            "global_head_dim": 16,
            "num_kv_shared_layers": 2,
            "hidden_size_per_layer_input": 4,
            "vocab_size_per_layer_input": len(tokenizer),
        }
        vision |= {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8}
    else:
        vision |= {"image_size": 8} | ({"model_type": "pixtral"} if family == "mistral3" else {})
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text('{"image_seq_length": 4}')
    return model


def random_groups(seed=0, lengths=((5, [3]), (70, [9, 2, 30]), (1, [1, 4]), (12, [60]))):
    """Groups of replies to one prompt each."""
    rng = np.random.default_rng(seed)
    groups = []
    for prompt_length, reply_lengths in lengths:
        prompt = rng.integers(2, 250, prompt_length).tolist()
        groups.append([reply_example(prompt, rng.integers(2, 250, n).tolist()) for n in reply_lengths])
    return groups


def logprobs_alone(model, groups, temperature=1.0):
    """The oracle: each example by itself through the model's ordinary forward pass."""
    parts = []
    for example in (example for group in groups for example in group):
        logits = model(torch.tensor(example.inputs)[None]).logits[0, example.positions] / temperature
        parts.append(logits.log_softmax(-1)[torch.arange(len(logits)), example.labels])
    return torch.cat(parts)


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


def assert_same_direction(actual, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()
