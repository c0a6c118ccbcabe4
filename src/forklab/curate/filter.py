"""A frozen cascade of stages, and the folder in which it is saved."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from forklab.curate.classifiers import Blocklist, FastText, Stack, Svm
from forklab.curate.embeddings import EmbeddingStage, Head, load_embedder
from forklab.curate.encoder import Encoder, load_encoder
from forklab.curate.features import FAMILIES, Features, feature_batches, unknown_share
from forklab.curate.inputs import fingerprint
from forklab.curate.likeness import Likeness, Profile, Reference, reference_from
from forklab.curate.words import Lexicon, char_counts
from forklab.errors import InputError
from forklab.store.keys import digest_of, file_digest

FORMAT = 2
MANIFEST = "filter.json"
_REFERENCE, _MODEL_FOLDERS = "reference.json", ("encoder", "embeddings")
_CONTENTS = ("weights.safetensors", "words.json", _REFERENCE, *_MODEL_FOLDERS)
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
    embeddings: EmbeddingStage | None = None
    reference: Reference | None = None  # A saved filter may have none.

    def reasons(self, texts: Sequence[str]) -> list[str | None]:
        """For each text, the stage that drops it, or None if it is kept."""
        return self.reasons_from(self.scores(texts))

    def examine(
        self, texts: Sequence[str], copies: Sequence[int] | None = None
    ) -> tuple[list[str | None], Profile]:
        """The reasons, and the texts' profile for `compare`. The profiles of a corpus's parts add up."""
        if self.reference is None:
            return self.reasons(texts), Profile()
        reasons, profile = list[str | None](), Profile()
        weights = np.ones(len(texts)) if copies is None else np.array(copies)
        for batch in feature_batches(texts, self.lexicon):
            scores, rows = self._score_batch(batch), slice(len(reasons), len(reasons) + len(batch.texts))
            hashes = np.array(list(map(fingerprint, batch.texts)), np.uint64)
            # The fingerprints of the labels are sorted.
            seen = self.seen.take(np.searchsorted(self.seen, hashes), mode="clip") == hashes
            profile.update(self.reference.profile(batch, self.combined_scores(scores), seen, weights[rows]))
            reasons += self.reasons_from(scores)
        return reasons, profile

    def compare(self, profile: Mapping[str, int]) -> Likeness | None:
        """How a corpus differs from the labelled documents, or None if the filter has no record of them."""
        return self.reference.compare(profile) if self.reference else None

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
        return self._reached(scores, -1)

    def combined_scores(self, scores: np.ndarray) -> np.ndarray:
        """The `combined` stage's scores, which are infinite for the texts that do not reach it."""
        if "combined" not in self.thresholds:
            return np.full(len(scores), np.inf)
        return self._reached(scores, list(self.thresholds).index("combined"))

    def _reached(self, scores: np.ndarray, stage: int) -> np.ndarray:
        dropped = (scores[:, :stage] > list(self.thresholds.values())[:stage]).any(axis=1)
        return np.where(dropped, np.inf, scores[:, stage])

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
        if stage == "embeddings":
            assert self.embeddings is not None
            is_last = self.encoder is None
            return self.embeddings.score(batch.texts, earlier["combined"], self.thresholds[stage], is_last)
        assert self.encoder is not None
        odds, before = self.encoder.score(batch.texts), earlier.get("embeddings", earlier.get("combined"))
        return odds if before is None else (odds + before) / 2


def rule_scores(batch: Features) -> dict[str, np.ndarray]:
    """The scores of the stages that learn nothing."""
    return {
        "empty": np.array([not text.strip() for text in batch.texts], float),
        "aoa": batch.ages,
        "unknown_words": unknown_share(batch.tokens),
    }


def check_destination(folder: Path) -> None:
    """Refuses a place where saving a filter would overwrite something that is not a filter."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a filter is a folder. Choose another --out.")
    own = set[str]()
    with suppress(InputError):
        own = {MANIFEST, *(name.partition("/")[0] for name in _read_manifest(folder)["files"])}
    for name in (MANIFEST, *_CONTENTS):
        if (folder / name).exists() and name not in own:
            raise InputError(f"A filter would replace {folder / name}. Move it, or choose another --out.")


def save_filter(cascade: Filter, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as name:
        scratch = Path(name)
        models = {name: getattr(cascade, name) for name in _MODELS}
        if cascade.embeddings:
            models["embeddings"] = cascade.embeddings.head
            cascade.embeddings.embedder.save(scratch / "embeddings")
        arrays = {
            f"{name}.{array.name}": np.ascontiguousarray(getattr(model, array.name))
            for name, model in models.items()
            for array in fields(model)
        }
        (scratch / "weights.safetensors").write_bytes(save(arrays | {"seen": cascade.seen}))
        words = {"blocklist": cascade.blocklist.ratios, "norms": cascade.lexicon.norms}
        (scratch / "words.json").write_text(json.dumps(words, indent=0, sort_keys=True))
        if cascade.reference:
            (scratch / _REFERENCE).write_text(json.dumps(asdict(cascade.reference), allow_nan=False))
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
        for part in _MODEL_FOLDERS:
            shutil.rmtree(folder / part, ignore_errors=True)
        (folder / _REFERENCE).unlink(missing_ok=True)
        for part in (*_CONTENTS, MANIFEST):
            if (scratch / part).exists():
                (scratch / part).replace(folder / part)


def load_filter(folder: Path | str) -> Filter:
    folder = Path(folder)
    manifest = _read_manifest(folder)
    for name, digest in manifest["files"].items():
        _check_file(folder / name, digest)
    arrays = load_file(folder / "weights.safetensors")

    def stored(name: str, kind: Any) -> Any:
        return kind(*(arrays[f"{name}.{array.name}"] for array in fields(kind)))

    models = {name: stored(name, kind) for name, kind in _MODELS.items()}
    words = json.loads((folder / "words.json").read_text())
    thresholds = {stage["name"]: stage["threshold"] for stage in manifest["stages"]}
    if "embeddings" in thresholds:
        models["embeddings"] = EmbeddingStage(
            load_embedder(folder / "embeddings"), stored("embeddings", Head)
        )
    return Filter(
        thresholds,
        Lexicon(words["norms"]),
        Blocklist(words["blocklist"]),
        tuple(manifest["notation"]),
        encoder=load_encoder(folder / "encoder") if "encoder" in thresholds else None,
        seen=arrays["seen"],
        summary=manifest["summary"],
        reference=load_reference(folder),
        **models,
    )


@lru_cache(maxsize=1)
def load_once(folder: Path, digest: str) -> Filter:
    """Loads a filter once per process, and refuses it unless it still has this digest."""
    if filter_digest(folder) != digest:
        raise InputError(f"The filter {folder} changed while it was in use. Run the command again.")
    return load_filter(folder)


def load_reference(folder: Path) -> Reference | None:
    """Reads the reference without the filter's models, which costs next to nothing."""
    if not (digest := _read_manifest(folder)["files"].get(_REFERENCE)):
        return None
    _check_file(folder / _REFERENCE, digest)
    return reference_from(json.loads((folder / _REFERENCE).read_bytes()))


def _check_file(path: Path, digest: str) -> None:
    if not path.is_file() or file_digest(path) != digest:
        raise InputError(f"{path} is missing or damaged. {_REPAIR}")


def filter_digest(folder: Path) -> str:
    """The hash that identifies a saved filter's contents."""
    return _read_manifest(folder)["digest"]


def runs_models(folder: Path) -> bool:
    """Whether a saved filter has a neural stage, which costs far more than all the others."""
    return any(stage["name"] in _MODEL_FOLDERS for stage in _read_manifest(folder)["stages"])


def _digest(manifest: Mapping[str, Any]) -> str:
    return digest_of({key: value for key, value in manifest.items() if key != "digest"})


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a filter: it has no {MANIFEST}. Run `forklab curate fit` first.")
    try:
        manifest = json.loads(path.read_bytes())
        if (found := manifest["format"]) > FORMAT:
            raise InputError(f"{path} has format {found}, and this forklab reads up to {FORMAT}. Upgrade it.")
        # An edited threshold would void the bound that the filter states.
        intact = manifest["digest"] == _digest(manifest)
    except (ValueError, KeyError, TypeError):
        intact = False
    if not intact:
        raise InputError(f"{path} was edited or damaged. {_REPAIR}")
    return manifest
