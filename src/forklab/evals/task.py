"""Problems with exact answers: pass@k beside guessing, confidence, abstention, and few-shot prompts."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean
from typing import Any

from forklab.evals.items import EvalContext, Item, Measurement, Reply, Sources, prompt_tokens
from forklab.evals.task_items import task_items
from forklab.randomness import derive_seed
from forklab.study.evals import TaskEval
from forklab.tasks.catalog import reward, stated_answer
from forklab.tasks.final_answer import moves_on
from forklab.tasks.problems import Problem

# Items are sampled in parts of about so many replies, so that memory does not grow with items × samples.
_REPLIES_AT_ONCE = 8192
_ABSTAINS = re.compile(
    r"\b(?:i (?:do not|don't) (?:know|understand)|i(?: am|'m) (?:not sure|unsure|unable|not able)|no idea"
    r"|i (?:cannot|can't|can not) (?:answer|solve|tell|say|determine|work|do|help)"
    r"|i (?:have not|haven't) learn|(?:cannot|can't) be (?:determined|solved|answered)"
    r"|not enough information|too (?:hard|difficult|advanced) for me)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Attempt:
    text: str
    finished: bool
    answer: Hashable | None  # None if the reply states none
    right: bool


def prepare(spec: TaskEval, sources: Sources) -> list[Item]:
    return task_items(spec, sources)


def measure(spec: TaskEval, items: list[Item], ctx: EvalContext) -> Measurement:
    def score(mine: list[Item]) -> list[tuple[dict[str, float], list[Attempt]]]:
        size, scored = max(1, _REPLIES_AT_ONCE // spec.samples), []
        for start in range(0, len(mine), size):
            scored += _score(spec, mine[start : start + size], ctx)
            ctx.progress(len(scored), len(mine))
        return scored

    scored = dict(zip((item.id for item in items), ctx.map_over_ranks(score, items), strict=True))
    groups = defaultdict(list)
    for item in items:
        groups[item.group].append(item)
    detail: dict[str, Any] = {
        "guessing": {group: _guessing(spec, part) for group, part in groups.items() if group is not None}
    }
    if spec.explanations == "both":
        detail["explained"] = {id: shown[1].text for id, (_, shown) in scored.items()}
    return Measurement(
        {metric: {id: values[metric] for id, (values, _) in scored.items()} for metric in spec.metrics()},
        [Reply(id, shown[0].text, shown[0].finished) for id, (_, shown) in scored.items()],
        _guessing(spec, items),
        detail,
    )


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one (Chen et al. 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def agreement(answers: Sequence[Hashable | None]) -> float:
    """The share of pairs that give the same answer. For a calibrated model its mean is pass@1."""
    counts = Counter(answer for answer in answers if answer is not None)
    return sum(math.comb(count, 2) for count in counts.values()) / math.comb(len(answers), 2)


def abstains(reply: str) -> bool:
    return _ABSTAINS.search(reply.replace("’", "'")) is not None


def read_attempt(problem: Problem, text: str, finished: bool) -> Attempt:
    finished = finished or moves_on(text)
    # The limit may have cut a number, and the 12 of 123 is not the model's answer.
    whole = text if finished else text[: len(text) - len(re.split(r"\s", text)[-1])]
    return Attempt(text, finished, stated_answer(problem, whole), bool(reward(problem, whole)))


def _score(spec: TaskEval, items: list[Item], ctx: EvalContext) -> list[Any]:
    """For each item its metrics, and its first reply to each prompt."""
    compared = spec.explanations == "both"
    draw = partial(_attempts, items, ctx, spec.max_new_tokens)
    sampled = [draw(prompt, spec.samples, spec.sampled_at) for prompt in range(1 + compared)]
    # Sampled answers differ by chance, so only greedy ones can show that the prompt changed them.
    greedy = [draw(prompt, 1, 0) for prompt in range(2)] if compared and spec.sampled_at else sampled
    scored = []
    for index, attempts in enumerate(sampled[0]):
        answers, right = [attempt.answer for attempt in attempts], sum(attempt.right for attempt in attempts)
        values = {f"pass@{k}": pass_at_k(spec.samples, right, k) for k in spec.ks} | {
            "abstention": fmean(abstains(attempt.text) for attempt in attempts),
            "unanswered": answers.count(None) / spec.samples,
            "unfinished": fmean(not attempt.finished for attempt in attempts),
        }
        if spec.samples > 1:
            values["confidence"] = agreement(answers)
        if compared:
            values["explained_pass@1"] = fmean(attempt.right for attempt in sampled[1][index])
            values["explained_unfinished"] = fmean(not attempt.finished for attempt in sampled[1][index])
            values["changed"] = float(greedy[0][index][0].answer != greedy[1][index][0].answer)
        scored.append((values, [by_prompt[index][0] for by_prompt in sampled]))
    return scored


def _attempts(
    items: list[Item], ctx: EvalContext, max_new_tokens: int, prompt: int, count: int, temperature: float
) -> list[list[Attempt]]:
    from forklab.model.sample import Sampling, sample

    renderer = ctx.renderer
    prompts = [prompt_tokens(item, renderer)[prompt] for item in items]
    samples = sample(
        ctx.scorer,
        [tokens for tokens in prompts for _ in range(count)],
        Sampling(max_new_tokens, renderer.stop_ids, temperature),
        [derive_seed("attempt", ctx.seed, item.text, n) for item in items for n in range(count)],
    )
    problems = [Problem(**item.content["problem"]) for item in items]

    @cache  # short replies repeat a great deal
    def read(index: int, tokens: tuple[int, ...], finished: bool) -> Attempt:
        return read_attempt(problems[index], renderer.decode(tokens), finished)

    return [
        [read(index, tuple(s.tokens), s.finished) for s in samples[index * count : (index + 1) * count]]
        for index in range(len(items))
    ]


def _guessing(spec: TaskEval, items: list[Item]) -> dict[str, float]:
    return {f"pass@{k}": fmean(1 - (1 - item.content["chance"]) ** k for item in items) for k in spec.ks}
