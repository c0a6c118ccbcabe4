"""Recall and leak on unseen documents, beside a TF-IDF + logistic baseline calibrated in the same way.

python benchmarks/filter_recall.py LABELLED [--aoa FILE] [--splits 20] [--by COLUMN]
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, ShuffleSplit

from forklab.curate.calibration import calibrated_threshold
from forklab.curate.filter import Filter
from forklab.curate.fit import PAPER_THRESHOLDS, fit_filter, split_documents
from forklab.curate.inputs import read_labelled, read_norms
from forklab.curate.labelled import Labelled, distinct, fingerprint
from forklab.curate.notation import FAMILIES
from forklab.data.readers.files import read_rows


def baseline(
    labelled: list[Labelled], unseen: list[str], max_leak: float, seed: int, ngrams: int
) -> np.ndarray:
    """Trains and calibrates on the same documents as the filter, with a cross-validated penalty."""
    training, calibration = split_documents(distinct(labelled)[0], max_leak, seed)
    tfidf = TfidfVectorizer(ngram_range=(1, ngrams), sublinear_tf=True)
    search = GridSearchCV(
        LogisticRegression(solver="liblinear"), {"C": [1, 10, 100]}, scoring="roc_auc", cv=3
    )
    search.fit(
        tfidf.fit_transform([each.text for each in training]), [not each.in_scope for each in training]
    )
    scores = search.decision_function(tfidf.transform([each.text for each in calibration]))
    return search.decision_function(tfidf.transform(unseen)) <= calibrated_threshold(scores, max_leak)


def keeps(cascade: Filter, texts: list[str]) -> np.ndarray:
    return np.array([reason is None for reason in cascade.reasons(texts)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled", type=Path)
    parser.add_argument("--aoa", type=Path, help="also fit with these norms")
    parser.add_argument("--max-leak", type=float, default=0.05)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--by", help="hold out whole groups of this column, in place of a random 30%%")
    args = parser.parse_args()

    documents, _ = distinct(read_labelled(args.labelled))
    variants = {"filter": {}} | ({"filter --aoa": read_norms(args.aoa)} if args.aoa else {})
    if args.by:
        group = {fingerprint(row.need("text")): row.need(args.by) for row in read_rows(args.labelled)}
        splits = GroupKFold(args.splits).split(
            documents, groups=[group[fingerprint(d.text)] for d in documents]
        )
    else:
        splits = ShuffleSplit(args.splits, test_size=0.3, random_state=0).split(documents)

    counts: dict[str, list[list[int]]] = {}
    for seed, (seen, unseen) in enumerate(splits):
        labelled, texts = [documents[row] for row in seen], [documents[row].text for row in unseen]
        inside = np.array([documents[row].in_scope for row in unseen])
        kept = {f"TF-IDF 1-{n} + logistic": baseline(labelled, texts, args.max_leak, seed, n) for n in (1, 2)}
        for name, norms in variants.items():
            with tempfile.TemporaryDirectory() as folder:
                cascade = fit_filter(labelled, Path(folder), args.max_leak, seed, norms=norms)
            kept[name] = keeps(cascade, texts)
        kept["paper's thresholds"] = keeps(
            replace(cascade, thresholds=PAPER_THRESHOLDS, notation=FAMILIES), texts
        )
        for name, mask in kept.items():
            row = [mask[inside].sum(), inside.sum(), mask[~inside].sum(), (~inside).sum()]
            counts.setdefault(name, []).append(row)

    print(f"{args.labelled.name}: {len(documents)} distinct documents, {args.splits} splits; rates in %")
    for name, rows in counts.items():
        kept_inside, inside, leaked, beyond = np.array(rows).T
        if args.by:
            folds = ", ".join(f"{k}/{n}" for k, n in zip(leaked, beyond, strict=True))
            recall, leak = 100 * kept_inside.sum() / inside.sum(), 100 * leaked.sum() / beyond.sum()
            print(f"{name:24} recall {recall:5.1f}  leak {leak:5.1f}  (leaks by fold: {folds})")
        else:
            recalls, leaks = 100 * kept_inside / inside, 100 * leaked / beyond
            print(
                f"{name:24} recall {recalls.mean():5.1f} ± {stats.sem(recalls):.1f}  "
                f"leak {leaks.mean():4.1f} ± {stats.sem(leaks):.1f}"
            )


if __name__ == "__main__":
    main()
