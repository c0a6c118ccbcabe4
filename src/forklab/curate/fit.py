"""Trains a filter's stages, and sets the last threshold from scores of documents that they did not see."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path

import numpy as np

from forklab.curate.calibration import calibrated_threshold, calibration_size, documents_needed, leak_bound
from forklab.curate.classifiers import fit_stack
from forklab.curate.embeddings import Embedder, EmbeddingStage, fit_head, load_embedder
from forklab.curate.encoder import EncoderRecipe, fit_encoder
from forklab.curate.features import FAMILIES, Features, feature_batches
from forklab.curate.filter import Filter, check_destination, rule_scores, save_filter
from forklab.curate.folds import cross_fit
from forklab.curate.inputs import Labelled, distinct, fingerprints
from forklab.curate.likeness import fit_reference
from forklab.curate.words import Lexicon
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
_MIN_TRAINING = 10
# The early stages spare every in-scope text that the last score would keep at this many times the limit.
_LENIENCE = 4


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
    """Fits a filter whose 95% bound on the leak meets `max_leak`, and saves it in `out`.

    The bound comes from cross-fitted scores of all the documents beyond the scope, so it is approximate.
    An `encoder` costs too much to fit once for each fold. Its bound is exact, from held-out documents.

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
    _check_labels(unique, max_leak, holds_out=bool(encoder))
    training, calibration = _split(unique, max_leak, seed) if encoder else (unique, [])
    texts, beyond = [each.text for each in training], np.array([not each.in_scope for each in training])
    embedder = (
        load_embedder(embeddings, embeddings_revision) if isinstance(embeddings, str | Path) else embeddings
    )
    held = f"; {len(calibration):,} more are held out for the bound" if calibration else ""
    progress(f"training on {len(training):,} documents{held}")
    lexicon = Lexicon(norms or {})
    batches = list(feature_batches(texts, lexicon))
    vectors = _embed(embedder, batches, progress) if embedder else None
    cascade, by_stage = _train(
        batches, beyond, lexicon, max_leak, preset, derive_seed("filter", seed), embedder, vectors
    )
    combined, scores = cascade.combined_scores(by_stage), cascade.last_scores(by_stage)[beyond]
    held_out = [each.text for each in calibration]
    if encoder:
        tuned = fit_encoder(texts, beyond, encoder, derive_seed("encoder", seed), progress)
        # The calibrated preset starts with no limit, written as the largest float, and lowers it below.
        threshold = 0.0 if preset == "paper" else float(np.finfo(np.float32).max)
        cascade = replace(cascade, encoder=tuned, thresholds={**cascade.thresholds, "encoder": threshold})
        by_stage = cascade.scores(held_out)
        combined, scores = (
            np.append(combined, cascade.combined_scores(by_stage)),
            cascade.last_scores(by_stage),
        )

    last, threshold = list(cascade.thresholds.items())[-1]
    if preset == "calibrated":
        threshold = min(threshold, calibrated_threshold(scores, max_leak))
    leaked = int((scores <= threshold).sum())
    summary = {
        "preset": preset,
        "max_leak": max_leak,
        "leak_bound": leak_bound(leaked, len(scores)),
        "seed": seed,
        "documents": len(documents),
        "model_labelled": sum(each.model_labelled for each in documents),
        "duplicates": len(documents) - len(unique),
        "conflicts": conflicts,
        "training_in_scope": int((~beyond).sum()),
        "training_beyond": int(beyond.sum()),
        "cross_fitted": not encoder,
        "calibration": len(scores),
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
        combined if preset == "calibrated" else None,
    )
    thresholds = {**cascade.thresholds, last: threshold}
    cascade = replace(
        cascade, thresholds=thresholds, seen=fingerprints(unique), summary=summary, reference=reference
    )
    save_filter(cascade, out)
    return cascade


def _check_labels(unique: Sequence[Labelled], max_leak: float, holds_out: bool) -> None:
    if not 0 < max_leak < 1:
        raise InputError(f"--max-leak is a fraction between 0 and 1, such as 0.05 for 5%, not {max_leak}.")
    inside = sum(each.in_scope for each in unique)
    beyond, needed = len(unique) - inside, documents_needed(max_leak) + (_MIN_TRAINING if holds_out else 0)
    if beyond < needed:
        raise InputError(
            f"Too few labels: a 95% bound of {100 * max_leak:g}% on the leak needs at least {needed} "
            f"distinct documents beyond the scope, and there are {beyond}. "
            f"Label {needed - beyond} more, or raise --max-leak."
        )
    for side, count in (("in scope", inside), ("beyond the scope", beyond)):
        if count < _MIN_TRAINING:
            raise InputError(
                f"Too few labels: training needs at least {_MIN_TRAINING} distinct documents {side}, "
                f"and there are {count}. Label {_MIN_TRAINING - count} more."
            )


def _split(unique: Sequence[Labelled], max_leak: float, seed: int) -> tuple[list[Labelled], list[Labelled]]:
    """Splits into training and calibration documents. Only beyond-scope documents are held out."""
    inside, beyond = ([each for each in unique if each.in_scope == side] for side in (True, False))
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
    preset: str,
    seed: int,
    embedder: Embedder | None,
    vectors: np.ndarray | None,
) -> tuple[Filter, np.ndarray]:
    """Fits every stage but the encoder. The last threshold starts just high enough for all in-scope texts.

    It also returns what `Filter.scores` would give for these texts, but from models that did not see them.
    """
    fitted = cross_fit(batches, beyond, seed)
    measures = np.concatenate([batch.measures() for batch in batches])
    stack, combined = fit_stack(np.column_stack([fitted.classifier_scores, measures]), beyond, seed)
    rules = [rule_scores(batch) for batch in batches]
    scores = {stage: np.concatenate([part[stage] for part in rules]) for stage in rules[0]}
    scores |= {
        "blocklist": fitted.blocklist_scores,
        "fasttext": fitted.classifier_scores[:, 0],
        "combined": combined,
    }
    last, embeddings = "combined", None
    if embedder and vectors is not None:
        head, scores["embeddings"] = fit_head(vectors, combined, beyond)
        last, embeddings = "embeddings", EmbeddingStage(embedder, head)

    found = np.concatenate([batch.notation for batch in batches])
    thresholds, unused = dict(PAPER_THRESHOLDS), np.ones(len(FAMILIES), bool)
    if preset == "calibrated":
        spared = ~beyond & (scores[last] <= np.quantile(scores[last][beyond], min(_LENIENCE * max_leak, 1)))
        for stage in ("aoa", "unknown_words", "blocklist", "fasttext", "combined"):
            thresholds[stage] = float(scores[stage][spared].max(initial=PAPER_THRESHOLDS.get(stage, 0)))
        thresholds[last] = float(scores[last][~beyond].max(initial=0))
        unused = ~found[spared].any(axis=0)
    scores["notation"] = found[:, unused].sum(axis=1)
    cascade = Filter(
        thresholds,
        lexicon,
        fitted.blocklist,
        tuple(compress(FAMILIES, unused)),
        fitted.fasttext,
        fitted.word_svm,
        fitted.char_svm,
        stack,
        embeddings=embeddings,
    )
    return cascade, np.column_stack([scores[stage] for stage in thresholds])
