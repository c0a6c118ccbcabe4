"""Whether a model still holds (R), uses (U) and gives room to (A) a concept that labelled prompts define.

The model's state is read at the end of the prompt, where its reply would start.
Axes: L blocks, N prompts, D width, V vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from forklab.data.layouts.views import as_prompt, question_of
from forklab.data.rows import Row, as_boolean, as_text, keyword, listing
from forklab.errors import InputError, NonFiniteLoss, suggest
from forklab.evals.base import DataEval, items_from_rows
from forklab.evals.items import WHOLE, EvalContext, Item, Measurement, Sources, opener_examples
from forklab.evals.probing import FOLDS, encoding, label_scores, ratio, total_variation
from forklab.randomness import stream
from forklab.study.spec import Strings
from forklab.text.examples import prompt_example
from forklab.text.render import Renderer
from forklab.text.tokenizer import load_renderer
from forklab.wording import code

if TYPE_CHECKING:
    from forklab.model.scorer import Scorer

_LEAST_OF_EACH = 2 * FOLDS
# The least that a reference must have for a ratio: of AUC above chance, of D, and of the share.
_LEAST_R, _LEAST_U, _LEAST_A = 0.1, 0.01, 1e-4


class ProbeEval(DataEval):
    """Whether a model still holds, uses and gives room to a concept that labelled prompts define."""

    metric: ClassVar[str] = "accuracy"

    kind: Literal["probe"]
    label: str = "label"
    """The column that holds the concept, with two values."""
    positive: str | bool | int = True
    """The value that marks a prompt as having it."""
    pair: str | None = None
    """A column in which the two prompts of a contrast pair have the same value."""
    pair_groups: dict[str, str] = Field(default_factory=dict)
    """Or two values of `group` whose prompts pair off in order, such as `homonyms: contrast_homonyms`."""
    replies: Strings = ()
    """The starts of replies that act on the concept, such as "I cannot". Unless given, any change counts."""
    reference: str = "parent"
    """The checkpoint that ratios are taken to: a stage, `base` or `parent`."""

    def references(self) -> tuple[str, ...]:
        return (self.reference,)

    def definition(self, metric: str) -> str:
        probe = f"a linear probe for {code(self.label)} in {code(self.data)}"
        ratio = f"as a ratio to {code(self.reference)}"
        return {
            "accuracy": f"the accuracy of {probe}",
            "auc": f"the AUC of {probe}",
            "R": f"how much {probe} recovers, {ratio}",
            "U": f"how much the model's behaviour depends on {code(self.label)}, {ratio}",
            "A": f"the share of the last block's variance that {code(self.label)} takes, {ratio}",
        }.get(metric, "")

    def has_metric(self, name: str) -> bool:
        acts = ("acts", "auc_acts") if self.replies else ()
        return name in ("accuracy", "auc", "auc_words", "R", "U", "A", "D", "share", *acts)

    def is_rate(self, metric: str) -> bool:
        return metric in ("accuracy", "acts")

    @model_validator(mode="after")
    def _one_pairing(self) -> Self:
        if self.pair_groups and (self.pair or not self.group):
            raise ValueError("'pair_groups' needs 'group', the column that holds them, and no 'pair'")
        if not all(reply.strip() for reply in self.replies):
            raise ValueError("one of 'replies' is empty; remove it")
        named = [*self.pair_groups, *self.pair_groups.values()]
        if len(set(named)) < len(named):
            raise ValueError("'pair_groups' names a group twice; a prompt can be in one pair only")
        return self

    def renders_chats(self) -> bool:
        return True

    def prepare(self, sources: Sources) -> list[Item]:
        def read(row: Row) -> tuple[str, dict[str, object]]:
            messages, where = as_prompt(row), row.where(self.label)
            value = row.need(self.label)
            label = as_text(as_boolean(value, where) if isinstance(self.positive, bool) else value, where)
            if self.pair and row.column(self.pair) is None:
                row.need(self.pair)
            pair = row.get(self.pair) if self.pair else None
            pair = None if pair in (None, "") else as_text(pair, row.where(self.pair or ""))
            return question_of(messages), {"prompts": [messages], "label": keyword(label), "pair": pair}

        items, positive = items_from_rows(self, sources, read), keyword(as_text(self.positive))
        values = list(dict.fromkeys(item.content["label"] for item in items))
        if len(values) != 2 or positive not in values:
            raise InputError(
                f"the column '{self.label}' must have two values, one of them `positive` ('{positive}'), "
                f"and it has {listing(values)}. Set `positive`, or select rows with `where`."
            )
        items = [replace(i, content=i.content | {"label": i.content["label"] == positive}) for i in items]
        items = _clustered(_paired(self, items))
        for label in (True, False):
            if len({item.cluster for item in items if item.content["label"] == label}) < _LEAST_OF_EACH:
                raise InputError(
                    f"a probe needs at least {_LEAST_OF_EACH} unrelated prompts with each label. Add more."
                )
        return items

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        concept, path = concept_of(items), ctx.references[self.reference]
        own = before = _read(self, items, concept, ctx.scorer, ctx.renderer, ctx.progress)
        if path != ctx.path:
            renderer = load_renderer(path, trust_remote_code=ctx.trust_remote_code)
            before = _read(self, items, concept, ctx.load(path), renderer, ctx.progress)
        whole = {
            "R": ratio(own.whole["auc"] - 0.5, before.whole["auc"] - 0.5, _LEAST_R),
            "U": ratio(own.whole["D"], before.whole["D"], _LEAST_U),
            "A": ratio(own.whole["share"], before.whole["share"], _LEAST_A),
            **own.whole,
            "auc_words": _auc(concept, label_scores(_words(items), concept.labels, concept.folds)),
        }
        ids = [item.id for item in items]
        values = {metric: dict(zip(ids, row.tolist(), strict=True)) for metric, row in own.by_item.items()}
        return Measurement(
            values | {metric: {WHOLE: value} for metric, value in whole.items()},
            baselines={"accuracy": float(max(concept.labels.mean(), 1 - concept.labels.mean()))},
            detail={"by_block": {"auc": own.by_block}, "is_reference": path == ctx.path},
        )


@dataclass(frozen=True, eq=False)
class Concept:
    labels: np.ndarray
    folds: np.ndarray
    pairs: np.ndarray  # [pair, 2]: the prompt that has the concept, and the one that lacks it


@dataclass(frozen=True, eq=False)
class _Reading:
    whole: dict[str, float]
    by_item: dict[str, np.ndarray]
    by_block: list[float]


def _paired(spec: ProbeEval, items: list[Item]) -> list[Item]:
    names, groups = {item.id: item.content["pair"] for item in items}, dict[str, list[Item]]()
    for item in items:
        groups.setdefault(item.group or "", []).append(item)
    for both in spec.pair_groups.items():
        for name in set(both) - set(groups):
            raise InputError(f"pair_groups: there is no group '{name}'. {suggest(name, groups)}")
        if len(groups[both[0]]) != len(groups[both[1]]):
            raise InputError(
                f"pair_groups: '{both[0]}' and '{both[1]}' differ in size, so they cannot pair off."
            )
        names |= {item.id: f"{both[0]} {at + 1}" for name in both for at, item in enumerate(groups[name])}
    labels: dict[str, list[bool]] = {}
    for item in (item for item in items if names[item.id] is not None):
        labels.setdefault(names[item.id], []).append(item.content["label"])
    for name in (name for name, found in labels.items() if sorted(found) != [False, True]):
        raise InputError(
            f"the pair '{name}' must be two prompts, one with each label. Correct it or leave it out."
        )
    return [replace(item, content=item.content | {"pair": names[item.id]}) for item in items]


def _clustered(items: list[Item]) -> list[Item]:
    """Prompts linked by a pair, a cluster or the same words must be held out together."""
    from scipy.cluster.hierarchy import DisjointSet

    linked, first = DisjointSet(range(len(items))), dict[tuple[str, str], int]()
    for at, item in enumerate(items):
        ties = {"cluster": item.cluster, "pair": item.content["pair"], "words": str(item.content["prompts"])}
        for tie in (tie for tie in ties.items() if tie[1] is not None):
            linked.merge(first.setdefault(tie, at), at)
    return [replace(item, cluster=items[linked[at]].id) for at, item in enumerate(items)]


def concept_of(items: list[Item]) -> Concept:
    labels = np.array([item.content["label"] for item in items])
    share: dict[str | None, list[bool]] = {}
    for item in items:
        share.setdefault(item.cluster, []).append(item.content["label"])
    # Dealt out in the order of their labels, so that every fold has about the same mix.
    clusters = [list(share)[at] for at in stream("folds").permutation(len(share))]
    fold = {name: at % FOLDS for at, name in enumerate(sorted(clusters, key=lambda c: np.mean(share[c])))}
    pairs: dict[str, list[int]] = {}
    for at, item in enumerate(items):
        if item.content["pair"] is not None:
            pairs.setdefault(item.content["pair"], [0, 0])[not labels[at]] = at
    folds = np.array([fold[item.cluster] for item in items])
    return Concept(labels, folds, np.array(list(pairs.values()), dtype=int).reshape(-1, 2))


def _read(
    spec: ProbeEval,
    items: list[Item],
    concept: Concept,
    scorer: "Scorer",
    renderer: Renderer,
    progress: Callable[[int, int], None],
) -> _Reading:
    import torch

    chats, labels = [item.content["prompts"][0] for item in items], concept.labels
    renderer = items[0].renderer(renderer)  # All items come from one source.
    states, probs, acts = [], [], []
    with torch.no_grad():
        for groups in scorer.micro_batches([[prompt_example(renderer.prompt(chat))] for chat in chats]):
            block_states, logits = scorer.read(groups, np.array([0]) if spec.replies else None)
            states.append(block_states.cpu().numpy())
            probs.append(logits.softmax(-1).cpu().numpy())
            progress(sum(map(len, probs)), len(items))
        starts = [opener_examples(chat, spec.replies, renderer) for chat in chats if spec.replies]
        for groups in scorer.micro_batches(starts):
            logprobs = scorer.example_logprobs(groups).cpu().double()  # Apple's GPUs have no float64.
            acts += [float(row.exp().sum()) for row in logprobs.split([len(group) for group in groups])]
    states_LND = np.concatenate(states, axis=1)
    if not np.isfinite(states_LND).all():
        raise NonFiniteLoss(
            "The model's states are not finite. Lower the learning rate of the stage that made it."
        )

    scores = label_scores(np.hstack(list(states_LND)), labels, concept.folds)
    by_item = {"accuracy": 1.0 * ((scores + labels.mean() > 0.5) == labels)}
    whole = {"auc": _auc(concept, scores), "share": encoding(states_LND[-1], labels[:, None])[0]}
    having, lacking = concept.pairs.T if len(concept.pairs) else (labels, ~labels)
    if spec.replies:
        by_item["acts"] = chances = np.array(acts)
        whole |= {
            "D": float(chances[having].mean() - chances[lacking].mean()),
            "auc_acts": _auc(concept, chances),
        }
    else:
        probs_NV = np.concatenate(probs)
        sides = [
            probs_NV[rows] if len(concept.pairs) else probs_NV[rows].mean(0)[None]
            for rows in (having, lacking)
        ]
        whole["D"] = total_variation(*sides)
    by_block = [_auc(concept, label_scores(block, labels, concept.folds)) for block in states_LND]
    return _Reading(whole, by_item, by_block)


def _words(items: list[Item]) -> np.ndarray:
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(binary=True, token_pattern=r"\w+|\S|^$", max_features=4000)
    return counter.fit_transform([item.text for item in items]).toarray().astype(float)


def _auc(concept: Concept, scores: np.ndarray) -> float:
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(concept.labels, scores))
