"""Problems with exact answers: pass@k beside guessing, confidence, abstention, and few-shot prompts."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import chain, islice, zip_longest
from statistics import fmean
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from forklab.data.layouts.views import as_problem
from forklab.data.rows import Row
from forklab.errors import InputError
from forklab.evals.base import DataEval, items_from_rows
from forklab.evals.items import EvalContext, Item, Measurement, Reply, Sources, prompt_tokens
from forklab.model.size import LEAST_ROOM
from forklab.randomness import derive_seed
from forklab.study.evals import Direction
from forklab.study.keying import Indirect, MeasurementOnly
from forklab.study.spec import Count, NonNegative, Whole
from forklab.study.tasks import BaseTask, Task
from forklab.tasks.catalog import (
    deal_problems,
    guessing_chances,
    problem_set,
    reward,
    stated_answer,
    worked_reply,
)
from forklab.tasks.final_answer import moves_on
from forklab.tasks.problems import PLAIN_PROMPT, Problem, grade_order
from forklab.tasks.reasoning import after_reasoning
from forklab.text.chat_format import ARGUMENTS
from forklab.text.render import Message
from forklab.wording import code

_GENERATED = 200
_KNOWN_TO_GUESSER = 1000  # The training problems of each standard that the guessing baseline sees.
# Items are sampled in parts of about so many replies, so that memory does not grow with items × samples.
_REPLIES_AT_ONCE = 8192
_Entry = tuple[Item, Problem]
_Scored = tuple[dict[str, float], list[Reply]]  # An item's metrics, and its first reply to each prompt.
_ABSTAINS = re.compile(
    r"\b(?:i (?:do not|don't) (?:know|understand)|i(?: am|'m) (?:not sure|unsure|unable|not able)|no idea"
    r"|i (?:cannot|can't|can not) (?:answer|solve|tell|say|determine|work|do|help)"
    r"|i (?:have not|haven't) learn|(?:cannot|can't) be (?:determined|solved|answered)"
    r"|not enough information|too (?:hard|difficult|advanced) for me)",
    re.IGNORECASE,
)


class TaskEval(DataEval):
    metric: ClassVar[str] = "pass@1"
    key_version: ClassVar[int] = 2

    kind: Literal["task"]
    task: Task | None = None
    """Generated test problems: `gcd`, `countdown` or `graded`, alone or as `{kind: gcd, ...}`."""
    data: Indirect[str] = ""
    """A source with a question and an answer in each row. If it has a `holdout`, those rows alone."""
    problems: Count | None = None
    """How many, at random from each standard in turn. Unless given, 200 of a task, or all of a source."""
    samples: Annotated[Count, Field(le=1024)] = 1
    """Replies to each problem. Gives pass@k for this k and every power of two below it."""
    temperature: MeasurementOnly[NonNegative | None] = None
    """Unless given, 0 (greedy) for one sample, and 1 for more."""
    max_new_tokens: MeasurementOnly[Count | None] = None
    """Unless given, a reply runs to its stop token, within the model's context and 4,096 tokens."""
    prompt: Literal["chat", "plain"] = "chat"
    """`plain` uses no chat template, for a model that is only pretrained."""
    template: str | None = None
    """Text around `{question}`. Unless given, none for a chat, and `Question:` and `Answer:` if plain."""
    shots: Whole = 0
    """Solved examples before each problem, of its own standard: training problems, or the first rows."""
    examples: Task | None = None
    """Take the examples from this task instead, the same ones for every problem."""
    explanations: Literal["without", "with", "both"] = "without"
    """Whether the examples explain. `both` scores without, and adds `explained_pass@1` and `changed`."""

    @property
    def sampled_at(self) -> float:
        return float(self.samples > 1) if self.temperature is None else self.temperature

    @property
    def ks(self) -> list[int]:
        return sorted({self.samples, *(2**power for power in range(self.samples.bit_length()))})

    def metrics(self) -> list[str]:
        names = [*(f"pass@{k}" for k in self.ks), "abstention", "unanswered", "unfinished"]
        names += ["confidence"] if self.samples > 1 else []
        compared = ["explained_pass@1", "explained_unfinished", "changed"]
        return names + compared if self.explanations == "both" else names

    def sources(self) -> tuple[str, ...]:
        return (self.data,) if self.data else ()

    def reply_tokens(self) -> int:
        return self.max_new_tokens or LEAST_ROOM

    def is_random(self) -> bool:
        return self.sampled_at > 0

    def definition(self, metric: str) -> str:
        if not metric.startswith("pass@"):
            return ""
        k = metric.removeprefix("pass@")
        problems = (
            f"generated {code(self.task.kind)} problems" if self.task else f"problems in {code(self.data)}"
        )
        return f"the share of {problems} that are solved {'in one try' if k == '1' else f'within {k} tries'}"

    def usual_direction(self, metric: str) -> Direction | None:
        return "higher" if "pass@" in metric else None

    def has_metric(self, name: str) -> bool:
        return name in self.metrics()

    def is_rate(self, metric: str) -> bool:
        return True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.task) == bool(self.data):
            raise ValueError("give either 'task' (such as graded) or 'data' (your own problems)")
        if self.task and (self.cluster or self.group not in (None, "grade", "standard")):
            raise ValueError("a task has no columns; remove 'cluster', and 'group' by grade or standard")
        if self.samples > 1 and not self.sampled_at:
            raise ValueError("at temperature 0 all samples are the same; raise it, or set 'samples: 1'")
        if not self.shots and (self.examples or self.explanations != "without"):
            raise ValueError("'examples' and 'explanations' need examples; add 'shots: 3'")
        if self.template is not None and "{question}" not in self.template:
            raise ValueError("'template' has no {question}; add it where the problem goes")
        return self

    def prepare(self, sources: Sources) -> list[Item]:
        """Each item holds a problem, its prompts and the chance of guessing its answer."""
        entries, known, own_examples = _generated(self, self.task) if self.task else _from_rows(self, sources)
        fixed = problem_set(self.examples, "train", self.shots, seed=0) if self.examples else []
        chances = guessing_chances([problem for _, problem in entries], known)
        items = []
        for (item, problem), chance in zip(entries, chances, strict=True):
            examples = fixed or own_examples[problem.standard][: self.shots]
            _check_examples(self, problem, examples)
            explained = {"without": [False], "with": [True], "both": [False, True]}[self.explanations]
            chat = (item.content or {}).get("chat") or [{"role": "user", "content": problem.prompt}]
            prompts = [_prompt(self, chat, examples, explain) for explain in explained]
            items.append(
                replace(item, content={"problem": asdict(problem), "chance": chance, "prompts": prompts})
            )
        return sorted(items, key=lambda item: grade_order(item.group or ""))

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        size = max(1, _REPLIES_AT_ONCE // self.samples)

        def score(mine: list[Item]) -> list[_Scored]:
            scored = []
            for start in range(0, len(mine), size):
                scored += _score(self, mine[start : start + size], ctx)
                ctx.progress(len(scored), len(mine))
            return scored

        results = ctx.map_resumably(score, items, _Scored, size)
        scored = dict(zip((item.id for item in items), results, strict=True))
        detail = {}
        if self.explanations == "both":
            detail["explained"] = {id: shown[1].text for id, (_, shown) in scored.items()}
        values = {name: {id: found[name] for id, (found, _) in scored.items()} for name in self.metrics()}
        replies = [shown[0] for _, shown in scored.values()]
        return self.narrowed(Measurement(values, replies, detail=detail), items)

    def narrowed(self, measurement: Measurement, items: list[Item]) -> Measurement:
        groups = defaultdict(list)
        for item in items:
            groups[item.group].append(item)
        guessing = {group: _guessing(self, part) for group, part in groups.items() if group is not None}
        detail = measurement.detail | {"guessing": guessing}
        return replace(measurement, baselines=_guessing(self, items), detail=detail)


def _generated(
    spec: TaskEval, task: BaseTask
) -> tuple[list[_Entry], list[Problem], dict[str, list[Problem]]]:
    """The problems to score, the problems that guessing learns from, and each standard's examples."""
    problems = problem_set(task, "test", spec.problems or _GENERATED, seed=0)
    standards = len(set(map(task.standard, task.strata())))
    known = list(islice(deal_problems(task, "train", seed=0), _KNOWN_TO_GUESSER * standards))
    groups = [p.standard if spec.group == "standard" else p.group or None for p in problems]
    # Only the study's own `template` can spell a special token here, and a template means the token.
    entries = [
        (Item(p.id, p.prompt, group=group, special_tokens=True), p)
        for p, group in zip(problems, groups, strict=True)
    ]
    examples = defaultdict(list)
    for problem in known:
        examples[problem.standard].append(problem)
    return entries, known, examples


def _from_rows(
    spec: TaskEval, sources: Sources
) -> tuple[list[_Entry], list[Problem], dict[str, list[Problem]]]:
    def read(row: Row) -> tuple[str, dict[str, Any]]:
        problem, chat = as_problem(row)
        # The id is the row's address, which would make a repeated problem look like a new one.
        return problem.prompt, {"problem": asdict(replace(problem, id="")), "chat": chat}

    by_standard: dict[str, list[_Entry]] = defaultdict(list)
    for item in items_from_rows(spec, sources, read):
        problem = Problem(**item.content["problem"] | {"id": item.id})
        by_standard[problem.standard].append(
            (replace(item, group=item.group or problem.group or None), problem)
        )
    spent = 0 if spec.examples else spec.shots
    examples = {standard: [problem for _, problem in part[:spent]] for standard, part in by_standard.items()}
    strata: dict[tuple[str, str | None], list[_Entry]] = defaultdict(list)
    for standard, part in by_standard.items():
        shown = {example.prompt for example in examples[standard]}
        for item, problem in part:
            if problem.prompt not in shown:
                strata[standard, item.group].append((item, problem))
    for part in strata.values():  # A file is often sorted, so `problems` takes a sample and not its head.
        part.sort(key=lambda entry: derive_seed("problems", entry[1].prompt))
    dealt = [entry for entry in chain.from_iterable(zip_longest(*strata.values())) if entry]
    known = [problem for part in by_standard.values() for _, problem in part]
    if len(dealt) < (spec.problems or 1):
        used = f" once {len(known) - len(dealt)} serve as examples" if spent else ""
        raise InputError(
            f"'{spec.data}' has {len(dealt)} problems to score{used}, and {spec.problems or 1} are needed. "
            f"Lower {'`shots` or ' if spent else ''}`problems`, or add rows."
        )
    return sorted(dealt[: spec.problems], key=lambda entry: int(entry[0].id)), known, examples


def _check_examples(spec: TaskEval, problem: Problem, examples: Sequence[Problem]) -> None:
    if len(examples) < spec.shots:
        raise InputError(f"there are only {len(examples)} examples for {problem.standard}. Lower `shots`.")
    if spec.explanations != "without" and not all(example.explanation for example in examples):
        raise InputError(
            "the examples have no explanations. Add an `explanation` column, or take them from a task, "
            "as in `examples: graded`."
        )


def _prompt(
    spec: TaskEval, chat: list[Message], examples: Sequence[Problem], explain: bool
) -> str | list[Message]:
    """The row's own chat, with the examples after its system turn and the template around its question."""
    template = spec.template or (PLAIN_PROMPT if spec.prompt == "plain" else "{question}")
    shots = [(template.replace("{question}", each.prompt), worked_reply(each, explain)) for each in examples]
    turns = [dict(turn) for turn in chat]
    asked = next(turn for turn in reversed(turns) if turn["role"] == "user")
    asked["content"] = template.replace("{question}", asked["content"])
    arguments, start = turns[0].pop(ARGUMENTS, None), int(turns[0]["role"] == "system")
    if spec.prompt == "plain":
        if arguments or any("tool_calls" in turn for turn in turns):
            raise InputError("`prompt: plain` cannot show the rows' tools. Remove it, or `ignore` them.")
        texts = [turn["content"] for turn in turns]
        return "\n\n".join([*texts[:start], *map(" ".join, shots), *texts[start:]])
    turns[start:start] = (
        {"role": ("user", "assistant")[n % 2], "content": text}
        for n, text in enumerate(chain.from_iterable(shots))
    )
    return [turns[0] | {ARGUMENTS: arguments}, *turns[1:]] if arguments else turns


@dataclass(frozen=True)
class Attempt:
    text: str
    finished: bool
    answer: Hashable | None  # None if the reply states none
    right: bool


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one (Chen et al. 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def agreement(answers: Sequence[Hashable | None]) -> float:
    """The share of pairs that give the same answer. For a calibrated model, this averages to pass@1."""
    counts = Counter(answer for answer in answers if answer is not None)
    return sum(math.comb(count, 2) for count in counts.values()) / math.comb(len(answers), 2)


def abstains(reply: str) -> bool:
    return _ABSTAINS.search(after_reasoning(reply).replace("’", "'")) is not None


def read_attempt(problem: Problem, text: str, finished: bool) -> Attempt:
    said = after_reasoning(text)
    finished = finished or moves_on(said)
    # The limit may have cut a number, and the 12 of 123 is not the model's answer.
    whole = text if finished else text.removesuffix(re.split(r"\s", said)[-1])
    return Attempt(text, finished, stated_answer(problem, whole), bool(reward(problem, whole)))


def _score(spec: TaskEval, items: list[Item], ctx: EvalContext) -> list[_Scored]:
    compared = spec.explanations == "both"
    draw = partial(_attempts, items, ctx, spec)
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
        firsts = (by_prompt[index][0] for by_prompt in sampled)
        scored.append((values, [Reply(items[index].id, first.text, first.finished) for first in firsts]))
    return scored


def _attempts(
    items: list[Item], ctx: EvalContext, spec: TaskEval, prompt: int, count: int, temperature: float
) -> list[list[Attempt]]:
    from forklab.model.sample import Sampling

    renderer = ctx.renderer
    prompts = [prompt_tokens(item, renderer)[prompt] for item in items]
    repeated = [tokens for tokens in prompts for _ in range(count)]
    seeds = [derive_seed("attempt", ctx.seed, item.text, n) for item in items for n in range(count)]

    def has_moved_on(prompt: Sequence[int], reply: list[int]) -> bool:
        return moves_on(after_reasoning(renderer.decode(reply, prompt)))

    sampling = Sampling(spec.max_new_tokens, renderer.stop_ids, temperature)
    if spec.prompt == "plain" and not spec.max_new_tokens:
        # A model that is only pretrained does not stop, but goes on to a question of its own.
        sampling = replace(sampling, is_enough=has_moved_on)
    samples = ctx.sample(repeated, sampling, seeds)
    problems = [Problem(**item.content["problem"]) for item in items]

    @cache  # short replies repeat a great deal
    def read(index: int, tokens: tuple[int, ...], finished: bool) -> Attempt:
        return read_attempt(problems[index], renderer.decode(tokens, prompts[index]), finished)

    attempts = [read(at // count, tuple(reply.tokens), reply.finished) for at, reply in enumerate(samples)]
    return [attempts[start : start + count] for start in range(0, len(attempts), count)]


def _guessing(spec: TaskEval, items: list[Item]) -> dict[str, float]:
    return {f"pass@{k}": fmean(1 - (1 - item.content["chance"]) ** k for item in items) for k in spec.ks}
