"""The optional last stage: an encoder such as ModernBERT, fine-tuned as a classifier."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from forklab.errors import InputError, NodeError
from forklab.randomness import stream

OnProgress = Callable[[str], None]
_BATCH = 8


@dataclass(frozen=True)
class EncoderRecipe:
    model: str = "answerdotai/ModernBERT-base"
    epochs: int = 2
    lr: float = 5e-5
    max_len: int = 512
    top_layers: int | None = None  # train only this many of the last layers, to save time


@dataclass(frozen=True)
class Encoder:
    model: Any
    tokenizer: Any

    def score(self, texts: Sequence[str]) -> np.ndarray:
        """The log odds of being beyond the scope. A long text scores as its worst window."""
        import torch

        windows = self.tokenizer(encodable(texts), truncation=True, return_overflowing_tokens=True)
        ids, text_of_window = windows["input_ids"], np.array(windows["overflow_to_sample_mapping"])
        order = np.argsort([len(window) for window in ids], kind="stable")
        scores = np.full(len(texts), -np.inf)
        with torch.inference_mode():
            for start in range(0, len(order), _BATCH):
                batch = order[start : start + _BATCH]
                logits = self.odds([ids[row] for row in batch]).cpu().numpy()
                np.maximum.at(scores, text_of_window[batch], logits)
        return scores

    def odds(self, ids: list[list[int]]) -> Any:
        inputs = self.tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(self.model.device)
        return self.model(**inputs).logits[:, 0]

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def model_device() -> str:
    """A CUDA GPU or the CPU. Apple's GPUs lack the double precision that settles close decisions."""
    from forklab.model.device import choose_compute

    return "cuda" if choose_compute().device == "cuda" else "cpu"


def load_encoder(source: Path | str) -> Encoder:
    import torch
    import transformers

    from forklab.model.load import quiet_transformers

    quiet_transformers()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            source, num_labels=1, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
    except (OSError, ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load the encoder '{source}'. Name a Hub id or a folder. {reason}") from None
    if tokenizer.pad_token is None:
        raise InputError(f"'{source}' has no padding token. Name an encoder such as {EncoderRecipe.model}.")
    return Encoder(model.to(model_device()).eval(), tokenizer)


def fit_encoder(
    texts: Sequence[str], beyond: np.ndarray, recipe: EncoderRecipe, seed: int, progress: OnProgress
) -> Encoder:
    """Trains on the first window of each text."""
    import torch

    with torch.random.fork_rng():
        torch.manual_seed(seed)
        encoder = load_encoder(recipe.model)
        model, tokenizer = encoder.model.train(), encoder.tokenizer
        tokenizer.model_max_length = min(recipe.max_len, tokenizer.model_max_length)
        if recipe.top_layers is not None:
            _freeze_below(model, recipe.top_layers)
        ids = tokenizer(encodable(texts), truncation=True)["input_ids"]
        rngs = (stream("encoder", seed, epoch) for epoch in range(recipe.epochs))
        batches = [batch for rng in rngs for batch in _batches(ids, rng)]
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, lr=recipe.lr)
        warmup, losses = math.ceil(len(batches) / 10), []
        for step, batch in enumerate(batches, 1):
            optimizer.param_groups[0]["lr"] = recipe.lr * min(step / warmup, 1 - (step - 1) / len(batches))
            odds = encoder.odds([ids[row] for row in batch])
            loss = torch.nn.functional.binary_cross_entropy_with_logits(odds, odds.new_tensor(beyond[batch]))
            if not loss.isfinite():
                raise NodeError(f"The encoder's loss is not finite at step {step}. Lower --encoder-lr.")
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            if step % warmup == 0:
                progress(f"encoder: step {step} of {len(batches)}, loss {np.mean(losses[-warmup:]):.3f}")
    model.eval()
    return encoder


def _batches(ids: list[list[int]], rng: np.random.Generator) -> list[np.ndarray]:
    """Shuffled batches of about equal lengths, which waste little on padding."""
    order = np.argsort([len(row) * rng.uniform(0.8, 1.25) for row in ids])
    return [order[start : start + _BATCH] for start in rng.permutation(range(0, len(ids), _BATCH))]


def _freeze_below(model: Any, top_layers: int) -> None:
    import torch

    layers = max((module for module in model.modules() if isinstance(module, torch.nn.ModuleList)), key=len)
    model.base_model.requires_grad_(False)
    layers[max(len(layers) - top_layers, 0) :].requires_grad_(True)


def encodable(texts: Sequence[str]) -> list[str]:
    # JSON can hold half of a surrogate pair, which the tokenizer refuses.
    return [text.encode(errors="replace").decode() for text in texts]
