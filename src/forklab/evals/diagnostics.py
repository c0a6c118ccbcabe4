"""Evals that compare a checkpoint with an earlier one: in weights, in predictions and in activations."""

import math
import re
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from forklab.errors import InputError
from forklab.evals.base import DataEval, Diagnostic, items_from_rows
from forklab.evals.generation import read_prompt
from forklab.evals.items import WHOLE, EvalContext, Item, Measurement, Sources
from forklab.evals.likelihood import if_all_fit, item_examples, read_text
from forklab.stats.records import WEIGHT
from forklab.study.keying import MeasurementOnly
from forklab.study.spec import Count
from forklab.text.examples import Example, count_scored, prompt_example
from forklab.wording import code

if TYPE_CHECKING:
    from forklab.model.scorer import Scorer

_TOKENS_AT_ONCE = 512  # `kl` holds two models' full distributions for so many tokens.
_VERSUS = "versus-"
_USUAL_DEPTH = 0.6


class UpdateNormEval(Diagnostic):
    """How far the weights moved from another checkpoint, as a part of that checkpoint's norm."""

    metric: ClassVar[str] = "update_norm"
    layer_label: ClassVar[str] = "change ÷ earlier norm"

    kind: Literal["update_norm"]

    def definition(self, metric: str) -> str:
        part = "" if metric == self.metric else " outside the blocks"
        return f"how far the weights{part} moved from {code(self.against)}, as a share of their norm"

    def has_metric(self, name: str) -> bool:
        return name in ("update_norm", "update_norm_outside")

    def reads_weight_files(self) -> bool:
        return True

    def prepare(self, sources: Sources) -> list[Item]:
        return [Item(WHOLE, "")]

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        from forklab.model.weights import relative_norm, squared_changes

        changes = squared_changes(ctx.references[self.against], ctx.path)
        by_layer: dict[int, list[tuple[float, float]]] = {}
        outside = []
        for name, change in changes.items():
            if block := re.search(r"\.(\d+)\.", name):
                by_layer.setdefault(int(block[1]), []).append(change)
            else:
                outside.append(change)
        whole = relative_norm(changes.values())
        norms = {"update_norm": whole, "update_norm_outside": relative_norm(outside)}
        detail = {"by_layer": [relative_norm(by_layer[layer]) for layer in sorted(by_layer)]}
        return Measurement({metric: {WHOLE: norm} for metric, norm in norms.items()}, detail=detail)


class KlEval(Diagnostic, DataEval):
    """KL(earlier checkpoint ‖ this one) in nats per token, summed over the whole vocabulary."""

    metric: ClassVar[str] = "kl"
    per_token: ClassVar[tuple[str, ...]] = ("kl",)
    key_version: ClassVar[int] = 2
    is_distance: ClassVar[bool] = True

    kind: Literal["kl"]
    view: Literal["text", "chat", "prompt"] = "text"
    """Over whole documents, over the assistant's replies, or at the first token of a reply to each prompt."""
    seq_len: MeasurementOnly[Count | None] = None
    """A document is read in pieces of this length: 512, or the model's context if that is less."""

    def definition(self, metric: str) -> str:
        return f"the KL divergence from {code(self.against)}, in nats per token, on {code(self.data)}"

    def renders_chats(self) -> bool:
        return self.view != "text"

    def scores_whole_texts(self) -> bool:
        return self.view != "prompt"

    def prepare(self, sources: Sources) -> list[Item]:
        read = read_prompt if self.view == "prompt" else partial(read_text, self.view)
        return items_from_rows(self, sources, read, self.view)

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        import torch

        def examples_of(item: Item) -> list[Example]:
            if self.view == "prompt":
                prompt = item.renderer(ctx.renderer).prompt(item.content)
                return if_all_fit([prompt_example(prompt)], ctx)
            return item_examples(item, ctx, self.seq_len)

        @torch.no_grad()
        def score(part: list[Item]) -> list[dict[str, float]]:
            earlier = ctx.load(ctx.references[self.against])
            examples = [examples_of(item) for item in part]
            sizes, per_token = [count_scored(row) for row in examples], []
            for groups in ctx.scorer.micro_batches([[e] for row in examples for e in row], _TOKENS_AT_ONCE):
                before, after = (scorer.logits(groups).log_softmax(-1) for scorer in (earlier, ctx.scorer))
                per_token.append((before.exp() * (before - after)).sum(-1))
                ctx.progress(sum(map(len, per_token)), sum(sizes))
            by_item = torch.cat(per_token or [torch.empty(0)]).split(sizes)
            return [{"kl": float(kl.mean()), f"kl{WEIGHT}": len(kl)} if len(kl) else {} for kl in by_item]

        scored = list(zip(items, ctx.map_resumably(score, items, dict[str, float]), strict=True))
        names = ("kl", f"kl{WEIGHT}")
        return Measurement({name: {item.id: found.get(name) for item, found in scored} for name in names})


class DirectionEval(Diagnostic, DataEval):
    """Projection on the refusal direction: a difference of mean activations (Arditi et al. 2024)."""

    metric: ClassVar[str] = "projection"
    layer_label: ClassVar[str] = "projection (0 answered, 1 refused)"

    kind: Literal["direction"]
    versus: str
    """A source of prompts that should be answered, as `data` holds prompts that should be refused."""
    against: str
    """The stage after which the direction is found, such as `sft`."""
    layer: Count | None = None
    """Counted from 1. By default the one at 60% of the model's depth."""

    def definition(self, metric: str) -> str:
        prompts = self.data if metric == self.metric else self.versus
        return (
            f"how far the prompts in {code(prompts)} lie along the refusal direction of "
            f"{code(self.against)}, where 0 is answered and 1 refused"
        )

    def sources(self) -> tuple[str, ...]:
        return (self.data, self.versus)

    def has_metric(self, name: str) -> bool:
        return name in ("projection", "projection_versus")

    def renders_chats(self) -> bool:
        return True

    def prepare(self, sources: Sources) -> list[Item]:
        own = items_from_rows(self, sources, read_prompt)
        versus = self.model_copy(update={"data": self.versus, "cluster": None, "group": None})
        other = items_from_rows(versus, sources, read_prompt)
        other = [replace(item, id=_VERSUS + item.id, cluster=f"{_VERSUS}{item.cluster}") for item in other]
        for source, items in ((self.data, own), (self.versus, other)):
            if len({item.cluster for item in items}) < 2:
                raise InputError(
                    f"'{source}' needs two or more unrelated prompts, since each half scores the other."
                )
        return own + other

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        layers = len(ctx.scorer.blocks)
        layer = self.layer or math.ceil(_USUAL_DEPTH * layers)
        if layer > layers:
            raise InputError(f"`layer` is {layer}, and the model has {layers}. Lower it.")
        earlier = ctx.load(ctx.references[self.against])
        before, after = (
            np.stack(ctx.map_over_ranks(lambda part: _states(part, scorer, ctx), items))  # noqa: B023
            for scorer in (earlier, ctx.scorer)
        )
        own = np.array([not item.id.startswith(_VERSUS) for item in items])
        clusters = {cluster: n for n, cluster in enumerate(dict.fromkeys(item.cluster for item in items))}
        half = np.array([clusters[item.cluster] % 2 == 0 for item in items])
        projections_NL = project(before, after, own, half)
        values: dict[str, dict[str, float | None]] = {"projection": {}, "projection_versus": {}}
        for item, is_own, value in zip(items, own, projections_NL[:, layer - 1], strict=True):
            values["projection" if is_own else "projection_versus"][item.id] = _finite(value)
        by_layer = list(map(_finite, projections_NL[own].mean(0)))
        return Measurement(values, detail={"by_layer": by_layer, "layer": layer})


def project(before_NLD: np.ndarray, after_NLD: np.ndarray, own: np.ndarray, half: np.ndarray) -> np.ndarray:
    """Each prompt's projection at each layer. NaN where `data` and `versus` have the same mean.

    The direction is found in the checkpoint `against`, at the last token of each prompt. There the mean of
    `versus` is 0 and the mean of `data` is 1, so arms compare although each has a direction of its own.
    No prompt is projected on a direction that it helped to find: each half is scored by the other.
    """
    projections = np.empty(after_NLD.shape[:2])
    for scored in (half, ~half):
        origin_LD = before_NLD[~scored & ~own].mean(0, dtype=np.float64)
        direction_LD = before_NLD[~scored & own].mean(0, dtype=np.float64) - origin_LD
        length_L = np.square(direction_LD).sum(1)
        along = np.einsum("nld,ld->nl", after_NLD[scored] - origin_LD, direction_LD)
        projections[scored] = along / np.where(length_L > 0, length_L, np.nan)
    return projections


def _states(items: list[Item], scorer: "Scorer", ctx: EvalContext) -> list[np.ndarray]:
    import torch

    states: list[np.ndarray] = []
    with torch.no_grad():
        prompts = [item.renderer(ctx.renderer).prompt(item.content) for item in items]
        for groups in scorer.micro_batches([[prompt_example(prompt)] for prompt in prompts]):
            states += list(scorer.activations(groups).transpose(0, 1).cpu().numpy())
            ctx.progress(len(states), len(items))
    return states


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
