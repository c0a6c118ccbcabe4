"""Trains a filter's stages, freezes them, and calibrates the last threshold on held-out documents."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from scipy import sparse

from forklab.curate.calibration import calibrated_threshold, calibration_size, documents_needed, leak_bound
from forklab.curate.classifiers import (
    Blocklist,
    FastText,
    Svm,
    fasttext_lines,
    fit_blocklist,
    fit_stack,
    fit_svm,
    fold_fasttext,
    train_fasttext,
    word_lists,
)
from forklab.curate.embeddings import Embedder, EmbeddingStage, fit_head, load_embedder
from forklab.curate.encoder import EncoderRecipe, fit_encoder
from forklab.curate.features import FAMILIES, Features, feature_batches
from forklab.curate.filter import Filter, check_destination, rule_scores, save_filter
from forklab.curate.inputs import Labelled, distinct, fingerprints
from forklab.curate.likeness import fit_reference
from forklab.curate.words import Lexicon, char_counts
from forklab.errors import InputError, suggest
from forklab.randomness import derive_seed, stream

PRESETS = ("calibrated", "paper")
# These are LittleLearner's thresholds, cheapest stage first. A classifier's score of 0 means even odds.
PAPER_THRESHOLDS = {
    "empty": 0.0,
    "aoa": 12.0,
    "unknown_words": 0.05,
    "blocklist": 0.0,
    "notation": 0.0,
    "fasttext": 0.0,
}
_FOLDS = 4
_MIN_TRAINING = 10
# The early stages spare every in-scope text that the last score would keep at this many times the limit.
_LENIENCE = 4


@dataclass(frozen=True)
class _TrainingFeatures:
    beyond: np.ndarray
    words: list[list[str]]
    lines: list[str]
    word_counts: sparse.csr_array
    char_counts: sparse.csr_array

    def fit(self, rows: np.ndarray, seed: int) -> tuple[Blocklist, FastText, Svm, Svm]:
        beyond = self.beyond[rows]
        return (
            fit_blocklist(list(compress(self.words, rows)), beyond),
            fold_fasttext(train_fasttext(list(compress(self.lines, rows)), beyond, seed)),
            fit_svm(self.word_counts[rows], beyond, 0.3, seed),
            fit_svm(self.char_counts[rows], beyond, 1.0, seed),
        )

    def cross_fitted_scores(self, seed: int) -> np.ndarray:
        """Each document's scores from a blocklist and classifiers that did not see it."""
        order = np.lexsort([stream("folds", seed).random(len(self.beyond)), self.beyond])
        folds = np.argsort(order) % _FOLDS
        scores = np.empty((len(order), 4))
        for fold in range(_FOLDS):
            held_out = folds == fold
            blocklist, fasttext, word_svm, char_svm = self.fit(~held_out, seed)
            ratios, texts = blocklist.ratios, compress(self.words, held_out)
            scores[held_out, 0] = [max((ratios.get(word, 0) for word in text), default=0) for text in texts]
            scores[held_out, 1] = fasttext.score(self.word_counts[held_out])
            scores[held_out, 2] = word_svm.score(self.word_counts[held_out])
            scores[held_out, 3] = char_svm.score(self.char_counts[held_out])
        return scores


def fit_filter(
    documents: Sequence[Labelled],
    out: Path,
    max_leak: float,
    seed: int = 0,
    *,
    norms: Mapping[str, float] | None = None,
    preset: str = "calibrated",
    encoder: EncoderRecipe | None = None,
    embeddings: str | Path | Embedder | None = None,
    embeddings_revision: str | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Filter:
    """Fits a filter whose leak is at most `max_leak` with 95% confidence, and saves it in `out`.

    `norms` are ages of acquisition by word. The `paper` preset keeps fixed thresholds, so its bound
    is only measured, and may lie above `max_leak`. `embeddings` is the Hub id or folder of a text encoder,
    of which the filter keeps a copy.
    """
    if preset not in PRESETS:
        raise InputError(f"There is no preset '{preset}'. {suggest(preset, PRESETS)}")
    if embeddings is not None and preset == "paper":
        raise InputError(
            "The paper's thresholds have no embeddings stage. Leave out --preset or --embeddings."
        )
    if embeddings_revision and embeddings is None:
        raise InputError(
            "--embeddings-revision has no effect without --embeddings. Add that, or leave it out."
        )
    check_destination(out)
    unique, conflicts = distinct(documents)
    training, calibration = split_documents(unique, max_leak, seed)
    texts, beyond = [each.text for each in training], np.array([not each.in_scope for each in training])
    embedder = (
        load_embedder(embeddings, embeddings_revision) if isinstance(embeddings, str | Path) else embeddings
    )
    progress(f"training on {len(training):,} documents; {len(calibration):,} more are held out for the bound")
    lexicon = Lexicon(norms or {})
    batches = list(feature_batches(texts, lexicon))
    vectors = _embed(embedder, batches, progress) if embedder else None
    cascade, combined = _train(
        batches, beyond, lexicon, max_leak, derive_seed("filter", seed), embedder, vectors
    )
    if preset == "paper":
        cascade = replace(cascade, thresholds=PAPER_THRESHOLDS, notation=FAMILIES)
    if encoder:
        tuned = fit_encoder(texts, beyond, encoder, derive_seed("encoder", seed), progress)
        # The calibrated preset starts with no limit, written as the largest float, and lowers it below.
        threshold = 0.0 if preset == "paper" else float(np.finfo(np.float32).max)
        cascade = replace(cascade, encoder=tuned, thresholds={**cascade.thresholds, "encoder": threshold})

    held_out = [each.text for each in calibration]
    by_stage = cascade.scores(held_out)
    scores = cascade.last_scores(by_stage)
    last, threshold = list(cascade.thresholds.items())[-1]
    if preset == "calibrated":
        threshold = min(threshold, calibrated_threshold(scores, max_leak))
    leaked = int((scores <= threshold).sum())
    summary = {
        "preset": preset,
        "max_leak": max_leak,
        "leak_bound": leak_bound(leaked, len(calibration)),
        "seed": seed,
        "documents": len(documents),
        "model_labelled": sum(each.model_labelled for each in documents),
        "duplicates": len(documents) - len(unique),
        "conflicts": conflicts,
        "training_in_scope": int((~beyond).sum()),
        "training_beyond": int(beyond.sum()),
        "calibration": len(calibration),
        "calibration_leaked": leaked,
        "norms": len(norms or {}),
        "encoder": asdict(encoder) if encoder else None,
    }
    if cascade.embeddings:
        summary["embeddings"] = cascade.embeddings.describe()
    copies = Counter(fingerprints(documents).tolist())
    reference = fit_reference(
        [*batches, *feature_batches(held_out, lexicon)],
        np.append(beyond, np.ones(len(held_out), bool)),
        np.array([copies[key] for key in fingerprints(training + calibration).tolist()]),
        np.append(combined, cascade.combined_scores(by_stage)) if preset == "calibrated" else None,
    )
    thresholds = {**cascade.thresholds, last: threshold}
    cascade = replace(
        cascade, thresholds=thresholds, seen=fingerprints(unique), summary=summary, reference=reference
    )
    save_filter(cascade, out)
    return cascade


def split_documents(
    unique: Sequence[Labelled], max_leak: float, seed: int
) -> tuple[list[Labelled], list[Labelled]]:
    """Splits into training and calibration documents. Only beyond-scope documents are held out."""
    if not 0 < max_leak < 1:
        raise InputError(f"--max-leak is a fraction between 0 and 1, such as 0.05 for 5%, not {max_leak}.")
    inside, beyond = ([each for each in unique if each.in_scope == side] for side in (True, False))
    needed = documents_needed(max_leak) + _MIN_TRAINING
    if len(beyond) < needed:
        raise InputError(
            f"Too few labels: a 95% bound of {100 * max_leak:g}% on the leak needs at least {needed} "
            f"distinct documents beyond the scope ({needed - _MIN_TRAINING} for the bound and "
            f"{_MIN_TRAINING} to train on), and there are {len(beyond)}. "
            f"Label {needed - len(beyond)} more, or raise --max-leak."
        )
    if len(inside) < _MIN_TRAINING:
        raise InputError(
            f"Too few labels: training needs at least {_MIN_TRAINING} distinct documents in scope, "
            f"and there are {len(inside)}. Label {_MIN_TRAINING - len(inside)} more."
        )
    shuffled = [beyond[index] for index in stream("calibration", seed).permutation(len(beyond))]
    size = min(calibration_size(len(beyond), max_leak), len(beyond) - _MIN_TRAINING)
    return inside + shuffled[size:], shuffled[:size]


def _embed(embedder: Embedder, batches: Sequence[Features], progress: Callable[[str], None]) -> np.ndarray:
    parts, total = [], sum(len(batch.texts) for batch in batches)
    for batch in batches:
        parts.append(embedder.embed(batch.texts))
        progress(f"embedded {sum(map(len, parts)):,} of {total:,} documents")
    return np.concatenate(parts)


def _train(
    batches: Sequence[Features],
    beyond: np.ndarray,
    lexicon: Lexicon,
    max_leak: float,
    seed: int,
    embedder: Embedder | None,
    vectors: np.ndarray | None,
) -> tuple[Filter, np.ndarray]:
    """Fits every stage but the encoder. The last threshold starts just high enough for all in-scope texts.

    It also returns each text's cross-fitted `combined` score, which is infinite if an earlier stage drops it.
    """
    counts = sparse.vstack([batch.word_counts for batch in batches], format="csr")
    chars = sparse.vstack([char_counts(batch.texts) for batch in batches], format="csr")
    words = [each for batch in batches for each in word_lists(batch.tokens)]
    training = _TrainingFeatures(beyond, words, fasttext_lines(counts), counts, chars)
    out_of_fold = training.cross_fitted_scores(seed)
    measures = np.concatenate([batch.measures() for batch in batches])
    stack, combined = fit_stack(
        np.column_stack([out_of_fold[:, 1:], measures]), beyond, seed, cross_fit=bool(embedder)
    )

    last, embeddings = combined, None
    if embedder and vectors is not None:
        head, last = fit_head(vectors, combined, beyond)
        embeddings = EmbeddingStage(embedder, head)

    spared = ~beyond & (last <= np.quantile(last[beyond], min(_LENIENCE * max_leak, 1)))
    rules = [rule_scores(batch) for batch in batches]
    scores = {stage: np.concatenate([part[stage] for part in rules]) for stage in ("aoa", "unknown_words")}
    scores |= {"blocklist": out_of_fold[:, 0], "fasttext": out_of_fold[:, 1]}
    thresholds = PAPER_THRESHOLDS | {
        stage: float(values[spared].max(initial=PAPER_THRESHOLDS[stage])) for stage, values in scores.items()
    }
    if embeddings:
        thresholds["combined"] = float(combined[spared].max(initial=0))
    thresholds["embeddings" if embeddings else "combined"] = float(last[~beyond].max(initial=0))
    found = np.concatenate([batch.notation for batch in batches])
    unused = ~found[spared].any(axis=0)
    notation = tuple(compress(FAMILIES, unused))
    dropped = [
        found[:, unused].any(axis=1),
        *(values > thresholds[stage] for stage, values in scores.items()),
    ]

    blocklist, fasttext, word_svm, char_svm = training.fit(np.ones(len(beyond), bool), seed)
    cascade = Filter(
        thresholds, lexicon, blocklist, notation, fasttext, word_svm, char_svm, stack, embeddings=embeddings
    )
    return cascade, np.where(np.any(dropped, axis=0), np.inf, combined)
