"""Alarms about a corpus that its filter's bound may not cover. `curate apply` uses the same words."""

from collections.abc import Iterator, Sequence

from forklab.stats.alarms.alarm import Alarm, Evidence
from forklab.stats.lineage import distinct_trainings
from forklab.wording import some

UNLIKE_ADVICE = (
    "The bound on the leak does not hold for it. Label a random sample of this corpus, cut into documents in "
    "the same way, and fit the filter on that, or measure the leak on it with `forklab curate audit`."
)
UNCHECKED_ADVICE = (
    "The bound on the leak holds only if they are alike. Fit the filter again to have that checked."
)


def unlike(corpus: str, differences: Sequence[str]) -> str:
    return f"{corpus} is unlike the filter's calibration set in {'; '.join(differences)}."


def unchecked(corpus: str) -> str:
    return (
        f"{corpus} was not compared with the calibration set: "
        "the filter was saved without a profile of that set."
    )


def unlike_corpora(evidence: Evidence) -> Iterator[Alarm]:
    filtered = [
        source
        for _, training in distinct_trainings(evidence.design)
        for source in training.sources
        if source.filtered
    ]
    # Seeds that draw their own samples of one source give slightly different figures, and one set will do.
    found = {source.name: source.unlike_labels for source in reversed(filtered) if source.unlike_labels}
    if found:
        findings = (unlike(f"The source {name}", differences) for name, differences in sorted(found.items()))
        yield Alarm("unlike_corpus", " ".join(findings), UNLIKE_ADVICE)
    if names := dict.fromkeys(source.name for source in filtered if source.unlike_labels is None):
        advice = f"{UNCHECKED_ADVICE} If the study fits it, run the study in a new store."
        yield Alarm("unchecked_corpus", unchecked(f"The filtered data ({some(names)})"), advice)
