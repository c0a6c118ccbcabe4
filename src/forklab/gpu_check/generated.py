"""A model with random weights and data with realistic lengths, so that nothing is downloaded."""

import threading
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from forklab.gpu_check.workload import Task, TimedRow, TimedWork
from forklab.model.load import save_model
from forklab.randomness import stream
from forklab.text.render import Renderer, prepare_tokenizer

_SPECIAL = ("</s>", "<unk>")
_SEEDED = threading.Lock()  # All threads draw from one generator.
DECODED_ROWS = {"decode-32": 32, "decode-1000": 1000, "decode-long": 128}


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    vocab: int
    seq_len: int
    batch_size: int  # A training step has about as many tokens as this many full rows.
    steps: int


OLMO_2_1B = Shape(layers=16, width=2048, heads=16, vocab=100_352, seq_len=2048, batch_size=32, steps=8)
SMALL = Shape(layers=2, width=64, heads=4, vocab=512, seq_len=64, batch_size=2, steps=4)


def random_model(shape: Shape, device: str = "cpu") -> Any:
    config = transformers.Olmo2Config(
        vocab_size=shape.vocab,
        hidden_size=shape.width,
        intermediate_size=4 * shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        max_position_embeddings=4096,
        pad_token_id=None,
        eos_token_id=0,
    )
    with _SEEDED, torch.device(device):
        torch.manual_seed(0)
        return transformers.Olmo2ForCausalLM(config).eval()


def save_random_model(shape: Shape, folder: Path, device: str = "cpu") -> int:
    """Saves a random model and a tokenizer with one word for each token. Returns the parameter count."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = [*_SPECIAL, *(f"w{token}" for token in range(len(_SPECIAL), shape.vocab))]
    backend = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, _SPECIAL[1]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_SPECIAL[0])
    prepare_tokenizer(tokenizer)
    model = random_model(shape, device)
    save_model(model, Renderer(tokenizer), folder)
    return model.num_parameters()


def draw_tokens(rng: np.random.Generator, vocab: int, median: float, longest: int) -> list[int]:
    """A text whose length is log-normal, like web pages and chats, and whose tokens follow Zipf's law."""
    length = int(np.clip(rng.lognormal(np.log(median), 1.0), 2, longest))
    return (len(_SPECIAL) + np.searchsorted(_zipf(vocab - len(_SPECIAL)), rng.random(length))).tolist()


def as_text(tokens: list[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


@cache
def _zipf(size: int) -> np.ndarray:
    cumulative = np.cumsum(1 / np.arange(1, size + 1))
    return cumulative / cumulative[-1]


def generated_workload(part: str, shape: Shape, model: Path) -> TimedWork:
    rng, full = stream("benchmark", part), shape.seq_len

    def tokens(median: float, longest: int) -> list[int]:
        return draw_tokens(rng, shape.vocab, median, longest)

    def document() -> TimedRow:
        text = tokens(full / 5, full)
        return TimedRow(text[:1], (text[1:],))

    def chat(replies: int) -> TimedRow:
        return TimedRow(
            tokens(full / 16, full // 4), tuple(tokens(full / 8, full // 2) for _ in range(replies))
        )

    def prompt() -> TimedRow:
        text = tokens(full / 32, max(8, full // 16))
        return TimedRow(text, text=as_text(text))

    tasks: dict[str, Task] = {"pretrain": "pretrain", "sft": "sft", "dpo": "dpo", "grpo": "grpo"}
    draw = {"pretrain": document, "sft": lambda: chat(1), "dpo": lambda: chat(2)}.get(part, prompt)
    if draw is prompt:
        size = DECODED_ROWS.get(part, max(1, shape.batch_size // 2))
    else:
        mean = np.mean([draw().tokens for _ in range(1000)])
        size = max(8, round(shape.batch_size * full / mean))
    new_tokens = max(4, full // {"grpo": 16, "decode-long": 2}.get(part, 32)) if draw is prompt else 0
    # Samples of a random model are nearly uniform, so one reply in twelve reaches the limit.
    stop_ids = tuple(range(0, shape.vocab, 2 * new_tokens // 5)) if part == "decode-long" else ()
    return TimedWork(
        name=part,
        task=tasks.get(part, "generate"),
        model=str(model),
        precision="bf16",
        steps=[
            [draw() for _ in range(size)] for _ in range(min(shape.steps, 4) if stop_ids else shape.steps)
        ],
        new_tokens=new_tokens,
        warm_steps=2,
        pass_tokens=8 * full,
        random_weights=True,
        stop_ids=stop_ids,
    )
