"""The `embeddings` stage: a kernel ridge regression on a text's vector, blended with the `combined` score.

A vector is the mean over the text's tokens of a frozen model's middle and last layers. The width of the
Gaussian kernel and the penalty are chosen by the leave-one-out error, which has a closed form. A wide kernel
acts as a linear model, so a linear model is among the candidates.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

from forklab.curate.encoder import encodable, model_device
from forklab.errors import InputError

EXAMPLE = "sentence-transformers/all-MiniLM-L6-v2"
# A saved filter's vectors depend on these two numbers, so changing either needs a new format.
# Sentence models are trained on short texts, and attention costs more in a longer window.
WINDOW, MOST_WINDOWS = 256, 8
# A small batch stays in a CPU's cache, and a large one keeps a GPU busy.
_BATCH_TOKENS, _TEXTS_AT_ONCE = {"cpu": 1024, "cuda": 16384}, 1024

_GAMMAS, _PENALTIES = (0.125, 0.5, 2.0), np.logspace(-3, 2, 11)
# With more labels than this, the kernel is approximated from this many (Nyström's method).
_MOST_LANDMARKS = 2048
# Rounding moves a score by far less than this, whatever the batch.
_CLOSE = 0.01
# The same for bf16, which moves MiniLM's scores by up to 0.02. At least two texts of each batch test this.
_CLOSE_IN_BF16, _MOST_BF16_ERROR, _PROBES = 0.2, 0.05, 2


@dataclass(frozen=True)
class Embedder:
    model: Any
    tokenizer: Any
    name: str
    commit: str | None  # None for a folder.
    fast_bf16: bool = field(default=False, kw_only=True)

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """One row for each text. Its last digits depend on the other texts, the threads and the machine."""
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        return np.concatenate([self._embed(texts[start : start + _TEXTS_AT_ONCE]) for start in starts])

    def embed_roughly(self, texts: Sequence[str]) -> np.ndarray:
        """Multiplies in bf16, which is over twice as fast where the processor has instructions for it."""
        import torch

        with torch.autocast(self.model.device.type, torch.bfloat16):
            return self.embed(texts)

    def embed_exactly(self, texts: Sequence[str]) -> np.ndarray:
        """Embeds each text alone and in double precision, which is several times as slow."""
        self.model.double()
        try:
            return np.concatenate([self._embed([text]) for text in texts])
        finally:
            self.model.float()

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _embed(self, texts: Sequence[str]) -> np.ndarray:
        import torch

        windows = sorted(self._windows(texts), key=lambda window: -len(window[1]))
        sums, tokens = np.zeros((len(texts), 2 * self.model.config.hidden_size)), np.zeros((len(texts), 1))
        start = 0
        while start < len(windows):
            width = len(windows[start][1])
            batch = windows[start : start + _BATCH_TOKENS[self.model.device.type] // width]
            start += len(batch)
            owners, lengths = [owner for owner, _ in batch], np.array([[len(ids)] for _, ids in batch])
            padded = [ids + [self.tokenizer.pad_token_id or 0] * (width - len(ids)) for _, ids in batch]
            ids_BT = torch.tensor(padded, device=self.model.device)
            mask_BT = torch.tensor(np.arange(width) < lengths, device=self.model.device).long()
            with torch.inference_mode():
                layers = self.model(input_ids=ids_BT, attention_mask=mask_BT, output_hidden_states=True)
                states = layers.hidden_states
                states_BTD = torch.cat([states[len(states) // 2], states[-1]], dim=-1)
                sums_BD = (states_BTD * mask_BT[..., None]).sum(dim=1, dtype=torch.float64)
            np.add.at(sums, owners, sums_BD.cpu().numpy())
            np.add.at(tokens, owners, lengths)
        return sums / np.maximum(tokens, 1)

    def _windows(self, texts: Sequence[str]) -> Iterator[tuple[int, list[int]]]:
        """Each window's text index and ids. A very long text gives a few windows, spread from end to end."""
        positions = getattr(self.model.config, "max_position_embeddings", WINDOW)
        size = min(WINDOW, self.tokenizer.model_max_length, positions)
        for owner, text in enumerate(encodable(texts)):
            cut = self.tokenizer([text], truncation=True, max_length=size, return_overflowing_tokens=True)
            windows = [ids for ids in cut["input_ids"] if ids]
            chosen = np.linspace(0, len(windows) - 1, min(len(windows), MOST_WINDOWS)).round().astype(int)
            yield from ((owner, windows[index]) for index in chosen)


def load_embedder(model: Path | str, revision: str | None = None) -> Embedder:
    """`model` is a Hub id or a folder. No code or pickle of the model's is run."""
    import torch
    import transformers
    from transformers.utils import cached_file

    from forklab.model.device import has_fast_bf16
    from forklab.model.load import quiet_transformers

    quiet_transformers()
    advice = f"Name a Hub id or a folder of a text encoder with safetensors weights, such as {EXAMPLE}."
    is_folder = model != "" and Path(model).expanduser().is_dir()
    source = str(Path(model).expanduser() if is_folder else model)
    if is_folder and revision:
        raise InputError(f"The embedding model {model} is a folder, which has no revisions. Leave that out.")
    try:
        # The Hub's cache names a folder by its commit. All files are then read at that one commit.
        commit = (
            None if is_folder else Path(cached_file(source, "config.json", revision=revision)).parent.name
        )
        options = {"revision": commit, "trust_remote_code": False}
        loaded, report = transformers.AutoModel.from_pretrained(
            source, dtype=torch.float32, use_safetensors=True, output_loading_info=True, **options
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
    except MemoryError:
        raise
    except Exception as error:  # The Hub, safetensors, json and transformers each raise their own errors.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot load the embedding model '{model}'. {advice} {reason}") from None
    # The pooler is never read, and many checkpoints lack it.
    if getattr(loaded, "pooler", None) is not None:
        loaded.pooler = None
    missing = sorted(name for name in report["missing_keys"] if not name.startswith("pooler."))
    problems = {
        "has a decoder as well": loaded.config.is_encoder_decoder,
        "does not read text alone": loaded.main_input_name != "input_ids"
        or not hasattr(loaded.config, "hidden_size"),
        f"lacks {len(missing)} of its tensors, which would be left random": missing,
        # Without its files, transformers makes a tokenizer that knows only the special tokens.
        "has no fast tokenizer": not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids),
    }
    if problem := next((problem for problem, found in problems.items() if found), None):
        raise InputError(f"The embedding model '{model}' {problem}. {advice}")
    device = model_device()
    return Embedder(loaded.to(device).eval(), tokenizer, str(model), commit, fast_bf16=has_fast_bf16(device))


@dataclass(frozen=True)
class Head:
    mean: np.ndarray
    scale: np.ndarray  # Standardises a vector, and includes the kernel's width.
    landmarks: np.ndarray
    weights: np.ndarray  # One for each landmark.
    blend: np.ndarray  # The bias, and the weights of the `combined` score and of the regression.

    def score(self, vectors: np.ndarray, combined: np.ndarray) -> np.ndarray:
        """The log odds of being beyond the scope."""
        regression = _kernel((vectors - self.mean) * self.scale, self.landmarks) @ self.weights
        return self.blend[0] + self.blend[1] * combined + self.blend[2] * regression


@dataclass(frozen=True)
class EmbeddingStage:
    embedder: Embedder
    head: Head

    def score(
        self, texts: Sequence[str], combined: np.ndarray, threshold: float, is_last: bool
    ) -> np.ndarray:
        """Texts close to the threshold are scored again alone, so that no decision depends on the batch.

        The last stage's scores need only fall on the right side of its threshold, so they may be rough.
        """
        if is_last and self.embedder.fast_bf16 and len(texts) > 2 * _PROBES:
            scores = self._score_roughly(texts, combined, threshold)
        else:
            scores = self.head.score(self.embedder.embed(texts), combined)
        if close := np.flatnonzero(np.abs(scores - threshold) < _CLOSE).tolist():
            vectors = self.embedder.embed_exactly([texts[row] for row in close])
            for row, vector in zip(close, vectors, strict=True):
                (scores[row],) = self.head.score(vector[None], combined[row])
        return scores

    def _score_roughly(self, texts: Sequence[str], combined: np.ndarray, threshold: float) -> np.ndarray:
        """Scores in bf16, and in fp32 near the threshold. If the two disagree there, all get fp32."""
        rough = self.head.score(self.embedder.embed_roughly(texts), combined)
        distance, scores = np.abs(rough - threshold), rough.copy()
        near = ~(distance >= _CLOSE_IN_BF16)  # A score that is not a number counts as near.
        near[np.argsort(distance)[:_PROBES]] = True
        scores[near] = self.head.score(self.embedder.embed(list(compress(texts, near))), combined[near])
        if np.abs(scores - rough).max() <= _MOST_BF16_ERROR:
            return scores
        return self.head.score(self.embedder.embed(texts), combined)

    def describe(self) -> dict[str, Any]:
        return {"model": self.embedder.name, "commit": self.embedder.commit}


def fit_head(vectors: np.ndarray, combined: np.ndarray, beyond: np.ndarray) -> tuple[Head, np.ndarray]:
    """The head, and its score for each row from a regression without that row. `combined` is cross-fitted."""
    mean, std = vectors.mean(axis=0), vectors.std(axis=0)
    unit = np.where(std > 1e-6, 1 / np.maximum(std, 1e-6), 0) / np.sqrt(len(std))
    chosen = np.linspace(0, len(vectors) - 1, min(len(vectors), _MOST_LANDMARKS)).round().astype(int)
    targets = beyond - beyond.mean()
    candidates = (
        (gamma, *fit)
        for gamma in _GAMMAS
        for fit in _ridge_fits((vectors - mean) * unit * np.sqrt(gamma), chosen, targets)
    )
    gamma, weights, left_out = min(candidates, key=lambda fit: np.square(fit[2] - targets).sum())
    members = np.column_stack([combined, left_out])
    blend, scale = _fit_blend(members, beyond), unit * np.sqrt(gamma)
    landmarks = ((vectors[chosen] - mean) * scale).astype(np.float32)
    return Head(mean, scale, landmarks, weights, blend), blend[0] + members @ blend[1:]


def _kernel(rows: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    landmarks = landmarks.astype(float)
    return np.exp(2 * rows @ landmarks.T - (rows**2).sum(axis=1)[:, None] - (landmarks**2).sum(axis=1))


def _ridge_fits(
    rows: np.ndarray, chosen: np.ndarray, targets: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each penalty, the weights of the chosen rows and every row's leave-one-out prediction."""
    kernel = _kernel(rows, rows[chosen])
    values, axes = np.linalg.eigh(kernel[chosen])
    values, axes = values[values > 1e-8], axes[:, values > 1e-8]
    # The kernel times this basis gives orthogonal features, so one decomposition serves every penalty.
    basis, features = axes / np.sqrt(values), axes * np.sqrt(values)
    if len(chosen) < len(rows):
        features = kernel @ basis
        values, rotation = np.linalg.eigh(features.T @ features)
        basis, features = basis @ rotation, features @ rotation
    squares = features**2
    for penalty in _PENALTIES:
        coefficients, leverage = targets @ features / (values + penalty), squares @ (1 / (values + penalty))
        yield basis @ coefficients, targets - (targets - features @ coefficients) / (1 - leverage)


def _fit_blend(members: np.ndarray, beyond: np.ndarray) -> np.ndarray:
    """A logistic regression with no negative weights, so that a member that knows nothing drops out."""
    from scipy.optimize import minimize

    mean, std = members.mean(axis=0), np.maximum(members.std(axis=0), 1e-6)
    rows = np.column_stack([np.ones(len(members)), (members - mean) / std])

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds, penalised = rows @ weights, np.append(0, weights[1:])
        value = (np.logaddexp(0, odds) - beyond * odds).sum() + penalised @ penalised
        return value, (expit(odds) - beyond) @ rows + 2 * penalised

    fitted = minimize(loss, np.zeros(3), jac=True, bounds=[(None, None), (0, None), (0, None)]).x
    return np.append(fitted[0] - fitted[1:] @ (mean / std), fitted[1:] / std)
