"""A frozen cascade of stages, and the folder in which it is saved."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from forklab.curate.blocklist import Blocklist
from forklab.curate.classifiers import FastText, Svm
from forklab.curate.encoder import Encoder, load_encoder
from forklab.curate.features import Features, feature_batches
from forklab.curate.ngrams import char_counts
from forklab.curate.notation import FAMILIES
from forklab.curate.readability import age_percentile, unknown_share
from forklab.curate.stack import Stack
from forklab.curate.words import Lexicon
from forklab.errors import InputError
from forklab.store.keys import digest_of, file_digest

FORMAT = 1
MANIFEST = "filter.json"
_CONTENTS = ("weights.safetensors", "words.json", "encoder")
_REPAIR = "Copy the filter again, or fit it again."
_MODELS = {"fasttext": FastText, "word_svm": Svm, "char_svm": Svm, "stack": Stack}


@dataclass(frozen=True)
class Filter:
    thresholds: Mapping[str, float]  # the stages in order; each drops the texts that score above its value
    lexicon: Lexicon
    blocklist: Blocklist
    notation: tuple[str, ...]  # the families of notation for which a text is dropped
    fasttext: FastText
    word_svm: Svm
    char_svm: Svm
    stack: Stack
    encoder: Encoder | None = None
    seen: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # fingerprints of the labels
    summary: Mapping[str, Any] = field(default_factory=dict)  # how it was fitted, and its bound on the leak

    def reasons(self, texts: Sequence[str]) -> list[str | None]:
        """For each text, the stage that drops it, or None if it is kept."""
        return self.reasons_from(self.scores(texts))

    def reasons_from(self, scores: np.ndarray) -> list[str | None]:
        names = [*self.thresholds, None]
        stops = np.column_stack([scores > list(self.thresholds.values()), np.ones(len(scores), bool)])
        return [names[stage] for stage in stops.argmax(axis=1)]

    def scores(self, texts: Sequence[str]) -> np.ndarray:
        """A score for each text and stage. The costly stages give NaN for a text that is already dropped."""
        batches = [self._score_batch(batch) for batch in feature_batches(texts, self.lexicon)]
        return np.concatenate([np.empty((0, len(self.thresholds))), *batches])

    def last_scores(self, scores: np.ndarray) -> np.ndarray:
        """The last stage's scores, made infinite for the texts that an earlier stage drops."""
        dropped = (scores[:, :-1] > list(self.thresholds.values())[:-1]).any(axis=1)
        return np.where(dropped, np.inf, scores[:, -1])

    def _score_batch(self, batch: Features) -> np.ndarray:
        scores = rule_scores(batch) | {
            "blocklist": self.blocklist.score(batch.tokens),
            "notation": batch.notation[:, np.isin(FAMILIES, self.notation)].sum(axis=1),
            "fasttext": self.fasttext.score(batch.word_counts),
        }
        kept = np.ones(len(batch.texts), bool)
        for stage, threshold in self.thresholds.items():
            if stage not in scores:
                scores[stage] = np.full(len(kept), np.nan)
                if kept.any():
                    earlier = {name: values[kept] for name, values in scores.items()}
                    scores[stage][kept] = self._score_costly(stage, batch.take(kept), earlier)
            kept &= scores[stage] <= threshold
        return np.column_stack([scores[stage] for stage in self.thresholds])

    def _score_costly(self, stage: str, batch: Features, earlier: Mapping[str, np.ndarray]) -> np.ndarray:
        if stage == "combined":
            words = self.word_svm.score(batch.word_counts)
            chars = self.char_svm.score(char_counts(batch.texts))
            return self.stack.score(np.column_stack([earlier["fasttext"], words, chars, batch.measures()]))
        assert self.encoder is not None
        odds = self.encoder.score(batch.texts)
        return (odds + earlier["combined"]) / 2 if "combined" in earlier else odds


def rule_scores(batch: Features) -> dict[str, np.ndarray]:
    """The scores of the stages that learn nothing."""
    return {
        "empty": np.array([not text.strip() for text in batch.texts], float),
        "aoa": age_percentile(batch.tokens),
        "unknown_words": unknown_share(batch.tokens),
    }


def check_destination(folder: Path) -> None:
    """Refuses a place where saving a filter would overwrite something that is not a filter."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a filter is a folder. Choose another --out.")
    if any((folder / name).exists() for name in (MANIFEST, *_CONTENTS)):
        try:
            _read_manifest(folder)
        except InputError:
            raise InputError(f"A filter would replace files in {folder}. Choose another --out.") from None


def save_filter(cascade: Filter, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as name:
        scratch = Path(name)
        arrays = {
            f"{model}.{array.name}": np.ascontiguousarray(getattr(getattr(cascade, model), array.name))
            for model, kind in _MODELS.items()
            for array in fields(kind)
        }
        (scratch / "weights.safetensors").write_bytes(save(arrays | {"seen": cascade.seen}))
        words = {"blocklist": cascade.blocklist.ratios, "norms": cascade.lexicon.norms}
        (scratch / "words.json").write_text(json.dumps(words, indent=0, sort_keys=True))
        if cascade.encoder:
            cascade.encoder.save(scratch / "encoder")
        files = sorted(path for path in scratch.rglob("*") if path.is_file())
        manifest = {
            "format": FORMAT,
            "stages": [{"name": stage, "threshold": value} for stage, value in cascade.thresholds.items()],
            "notation": cascade.notation,
            "summary": cascade.summary,
            "files": {path.relative_to(scratch).as_posix(): file_digest(path) for path in files},
        }
        manifest["digest"] = _digest(manifest)
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=2, allow_nan=False) + "\n")
        shutil.rmtree(folder / "encoder", ignore_errors=True)
        for part in (*_CONTENTS, MANIFEST):
            if (scratch / part).exists():
                (scratch / part).replace(folder / part)


def load_filter(folder: Path | str) -> Filter:
    folder = Path(folder)
    manifest = _read_manifest(folder)
    for name, digest in manifest["files"].items():
        if not (folder / name).is_file() or file_digest(folder / name) != digest:
            raise InputError(f"{folder / name} is missing or damaged. {_REPAIR}")
    arrays = load_file(folder / "weights.safetensors")
    models: dict[str, Any] = {
        model: kind(*(arrays[f"{model}.{array.name}"] for array in fields(kind)))
        for model, kind in _MODELS.items()
    }
    words = json.loads((folder / "words.json").read_text())
    thresholds = {stage["name"]: stage["threshold"] for stage in manifest["stages"]}
    return Filter(
        thresholds,
        Lexicon(words["norms"]),
        Blocklist(words["blocklist"]),
        tuple(manifest["notation"]),
        encoder=load_encoder(folder / "encoder") if "encoder" in thresholds else None,
        seen=arrays["seen"],
        summary=manifest["summary"],
        **models,
    )


def filter_digest(folder: Path) -> str:
    """The hash that identifies a saved filter's contents."""
    return _read_manifest(folder)["digest"]


def _digest(manifest: Mapping[str, Any]) -> str:
    return digest_of({key: value for key, value in manifest.items() if key != "digest"})


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a filter: it has no {MANIFEST}. Run `forklab curate fit` first.")
    try:
        manifest = json.loads(path.read_bytes())
        if (found := manifest["format"]) > FORMAT:
            raise InputError(f"{path} has format {found}, and this forklab reads {FORMAT}. Upgrade it.")
        # An edited threshold would void the bound that the filter states.
        intact = manifest["digest"] == _digest(manifest)
    except (ValueError, KeyError, TypeError):
        intact = False
    if not intact:
        raise InputError(f"{path} was edited or damaged. {_REPAIR}")
    return manifest
