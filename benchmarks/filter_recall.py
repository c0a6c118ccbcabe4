"""Recall and leak on unseen documents, beside a TF-IDF + logistic baseline calibrated in the same way.

python benchmarks/filter_recall.py LABELLED [--aoa FILE] [--splits 20] [--seeds 2] [--by COLUMN]
    [--embeddings MODEL] [--encoder MODEL] [--other CORPUS ...]

The spread is the standard deviation of recall over the seeds of one split, pooled over the splits.
It also counts the splits in which the unseen documents, or another corpus, are called unlike the labels.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, ShuffleSplit, StratifiedKFold

from forklab.curate.calibration import calibrated_threshold
from forklab.curate.embeddings import Embedder, load_embedder
from forklab.curate.encoder import EncoderRecipe
from forklab.curate.features import FAMILIES
from forklab.curate.filter import Filter
from forklab.curate.fit import PAPER_THRESHOLDS, fit_filter
from forklab.curate.inputs import Labelled, distinct, fingerprint, read_labelled, read_norms, text_of
from forklab.data.readers.files import read_rows


@dataclass(frozen=True)
class Remembered(Embedder):
    """Embeds each document once for all splits. The model is frozen, so nothing leaks between them."""

    vectors: dict[str, np.ndarray]

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        if new := [text for text in texts if text not in self.vectors]:
            self.vectors.update(zip(new, super().embed(new), strict=True))
        return np.array([self.vectors[text] for text in texts])

    def save(self, folder: Path) -> None:
        """These filters are never loaded again."""


def baseline(labelled: list[Labelled], unseen: list[str], max_leak: float, seed: int) -> np.ndarray:
    """The mean of ten folds' models, with a cross-validated penalty and the filter's kind of threshold."""
    tfidf = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    rows, new = tfidf.fit_transform([each.text for each in labelled]), tfidf.transform(unseen)
    beyond = np.array([not each.in_scope for each in labelled])
    search = GridSearchCV(
        LogisticRegression(solver="liblinear", dual=True, max_iter=1000),
        {"C": [1, 10, 100]},
        scoring="roc_auc",
        cv=3,
    )
    best, scores, by_fold = search.fit(rows, beyond).best_estimator_, np.empty(len(beyond)), []
    for training, held_out in StratifiedKFold(10, shuffle=True, random_state=seed).split(rows, beyond):
        model = clone(best).fit(rows[training], beyond[training])
        scores[held_out] = model.decision_function(rows[held_out])
        by_fold.append(model.decision_function(new))
    return np.mean(by_fold, axis=0) <= calibrated_threshold(scores[beyond], max_leak)


def fit(labelled: list[Labelled], max_leak: float, seed: int, options: dict) -> Filter:
    with tempfile.TemporaryDirectory() as folder:
        return fit_filter(labelled, Path(folder), max_leak, seed, **options)


def keeps(cascade: Filter, texts: list[str]) -> np.ndarray:
    return np.array([reason is None for reason in cascade.reasons(texts)])


def sample(corpus: Path, size: int = 1000) -> list[str]:
    texts = [text_of(row) for row in read_rows(corpus)]
    return [texts[row] for row in np.random.default_rng(0).permutation(len(texts))[:size]]


def differing(cascade: Filter, texts: list[str], inside: np.ndarray, others: dict) -> dict[str, list[str]]:
    """For several corpora, the measures in which each is unlike the labels."""
    profiles = {
        f"unseen, {name}": cascade.examine(list(compress(texts, rows)))[1]
        for name, rows in (("in scope", inside), ("beyond", ~inside))
    }
    whole = sum(profiles.values(), Counter())
    profiles |= {"unseen": whole, "unseen, a million copies": {key: n * 10**6 for key, n in whole.items()}}
    profiles |= {name: cascade.examine(corpus)[1] for name, corpus in others.items()}
    return {
        name: [gap.measure for gap in cascade.compare(profile).gaps if gap.distance > gap.limit]
        for name, profile in profiles.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled", type=Path)
    parser.add_argument("--aoa", type=Path, help="also fit with these norms")
    parser.add_argument("--embeddings", help="also fit with this model's embeddings")
    parser.add_argument("--encoder", help="also fine-tune all of this model")
    parser.add_argument("--encoder-epochs", type=int, default=3)
    parser.add_argument("--encoder-lr", type=float, default=EncoderRecipe.lr)
    parser.add_argument(
        "--other", type=Path, nargs="*", default=[], help="corpora to compare with the labels"
    )
    parser.add_argument("--max-leak", type=float, default=0.05)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=2, help="fits of each filter on each split")
    parser.add_argument("--by", help="hold out whole groups of this column, in place of a random 30%%")
    args = parser.parse_args()

    documents, _ = distinct(read_labelled(args.labelled))
    variants = {"filter": {}} | ({"filter --aoa": {"norms": read_norms(args.aoa)}} if args.aoa else {})
    if args.embeddings:
        embedder = Remembered(**vars(load_embedder(args.embeddings)) | {"fast_bf16": False}, vectors={})
        variants["filter --embeddings"] = {"embeddings": embedder}
    if args.encoder:
        recipe = EncoderRecipe(args.encoder, args.encoder_epochs, args.encoder_lr)
        variants["filter --encoder"] = {"encoder": recipe}
    others = {corpus.name: sample(corpus) for corpus in args.other}
    if args.by:
        group = {fingerprint(row.need("text")): row.need(args.by) for row in read_rows(args.labelled)}
        splits = GroupKFold(args.splits).split(
            documents, groups=[group[fingerprint(d.text)] for d in documents]
        )
    else:
        splits = ShuffleSplit(args.splits, test_size=0.3, random_state=0).split(documents)

    counts: dict[str, list[list[list[int]]]] = {}
    alarms: dict[str, list[list[str]]] = {}
    for split, (seen, unseen) in enumerate(splits):
        labelled, texts = [documents[row] for row in seen], [documents[row].text for row in unseen]
        inside = np.array([documents[row].in_scope for row in unseen])
        seeds = range(split, args.splits * args.seeds, args.splits)
        fitted = {
            name: [fit(labelled, args.max_leak, seed, options) for seed in seeds]
            for name, options in variants.items()
        }
        cascade = fitted.get("filter --aoa", fitted["filter"])[0]
        fitted["paper's thresholds"] = [replace(cascade, thresholds=PAPER_THRESHOLDS, notation=FAMILIES)]
        kept = {name: [keeps(each, texts) for each in filters] for name, filters in fitted.items()}
        kept["TF-IDF + logistic"] = [baseline(labelled, texts, args.max_leak, split)]
        for name, measures in differing(fitted["filter"][0], texts, inside, others).items():
            alarms.setdefault(name, []).append(measures)
        for name, masks in kept.items():
            rows = [
                [mask[inside].sum(), inside.sum(), mask[~inside].sum(), (~inside).sum()] for mask in masks
            ]
            counts.setdefault(name, []).append(rows)

    print(f"{args.labelled.name}: {len(documents)} distinct documents, {args.splits} splits; rates in %")
    for name, by_split in counts.items():
        # Each of these has a row for each split and a column for each seed.
        kept_inside, inside, leaked, beyond = np.moveaxis(by_split, -1, 0)
        if args.by:
            recall, leak = 100 * kept_inside.sum() / inside.sum(), 100 * leaked.sum() / beyond.sum()
            worst = 100 * (leaked / beyond).mean(axis=1).max()
            print(f"{name:24} recall {recall:5.1f}  leak {leak:5.1f}  worst fold's leak {worst:.1f}")
        else:
            recalls, leaks = 100 * kept_inside / inside, 100 * leaked / beyond
            spread = f"  spread {recalls.var(axis=1, ddof=1).mean() ** 0.5:.1f}" if leaks.shape[1] > 1 else ""
            print(
                f"{name:24} recall {recalls.mean():5.1f} ± {stats.sem(recalls.mean(axis=1)):.1f}  "
                f"leak {leaks.mean():4.1f} ± {stats.sem(leaks.mean(axis=1)):.1f}{spread}"
            )
    for name, found in alarms.items():
        measures = dict(Counter(measure for split in found for measure in split))
        print(
            f"{name:24} unlike the labels in {sum(map(bool, found))} of {len(found)} splits {measures or ''}"
        )


if __name__ == "__main__":
    main()
