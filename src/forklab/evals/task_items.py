"""The problems of a `task` eval, each with its prompts and the chance of guessing its answer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING, Any

from forklab.data.layouts.problems import as_problem
from forklab.data.rows import Row
from forklab.errors import InputError
from forklab.evals.items import Item, Sources, items_from_rows
from forklab.tasks.base import PLAIN_PROMPT, BaseTask
from forklab.tasks.catalog import deal_problems, guessing_chances, problem_set, worked_reply
from forklab.tasks.grades import grade_order
from forklab.tasks.problems import Problem
from forklab.text.chat_format import ARGUMENTS
from forklab.text.render import Message

if TYPE_CHECKING:
    from forklab.evals.task import TaskEval

_GENERATED = 200
_KNOWN_TO_GUESSER = 1000  # for each standard

Entry = tuple[Item, Problem]


def task_items(spec: "TaskEval", sources: Sources) -> list[Item]:
    entries, known, own_examples = _generated(spec, spec.task) if spec.task else _from_rows(spec, sources)
    fixed = problem_set(spec.examples, "train", spec.shots, seed=0) if spec.examples else []
    chances = guessing_chances([problem for _, problem in entries], known)
    items = []
    for (item, problem), chance in zip(entries, chances, strict=True):
        examples = fixed or own_examples[problem.standard][: spec.shots]
        _check_examples(spec, problem, examples)
        explained = {"without": [False], "with": [True], "both": [False, True]}[spec.explanations]
        chat = (item.content or {}).get("chat") or [{"role": "user", "content": problem.prompt}]
        prompts = [_prompt(spec, chat, examples, explain) for explain in explained]
        items.append(
            replace(item, content={"problem": asdict(problem), "chance": chance, "prompts": prompts})
        )
    return sorted(items, key=lambda item: grade_order(item.group or ""))


def _generated(
    spec: "TaskEval", task: BaseTask
) -> tuple[list[Entry], list[Problem], dict[str, list[Problem]]]:
    problems = problem_set(task, "test", spec.problems or _GENERATED, seed=0)
    standards = len(set(map(task.standard, task.strata())))
    known = list(islice(deal_problems(task, "train", seed=0), _KNOWN_TO_GUESSER * standards))
    groups = [p.standard if spec.group == "standard" else p.group or None for p in problems]
    # Only the study's own `template` can spell a special token here, and then it means the token.
    entries = [
        (Item(p.id, p.prompt, group=group, special_tokens=True), p)
        for p, group in zip(problems, groups, strict=True)
    ]
    examples = defaultdict(list)
    for problem in known:
        examples[problem.standard].append(problem)
    return entries, known, examples


def _from_rows(
    spec: "TaskEval", sources: Sources
) -> tuple[list[Entry], list[Problem], dict[str, list[Problem]]]:
    def read(row: Row) -> tuple[str, dict[str, Any]]:
        problem, chat = as_problem(row)
        # Without the row's address, which would make a repeated problem look like a new one.
        return problem.prompt, {"problem": asdict(replace(problem, id="")), "chat": chat}

    by_standard: dict[str, list[Entry]] = defaultdict(list)
    for item in items_from_rows(spec, sources, read):
        problem = Problem(**item.content["problem"] | {"id": item.id})
        by_standard[problem.standard].append(
            (replace(item, group=item.group or problem.group or None), problem)
        )
    spent = 0 if spec.examples else spec.shots
    examples = {code: [problem for _, problem in part[:spent]] for code, part in by_standard.items()}
    strata: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)
    for code, part in by_standard.items():
        shown = {example.prompt for example in examples[code]}
        for item, problem in part:
            if problem.prompt not in shown:
                strata[code, item.group].append((item, problem))
    dealt = [entry for entry in chain.from_iterable(zip_longest(*strata.values())) if entry]
    known = [problem for part in by_standard.values() for _, problem in part]
    if len(dealt) < (spec.problems or 1):
        used = f" once {len(known) - len(dealt)} serve as examples" if spent else ""
        raise InputError(
            f"'{spec.data}' has {len(dealt)} problems to score{used}, and {spec.problems or 1} are needed. "
            f"Lower {'`shots` or ' if spent else ''}`problems`, or add rows."
        )
    return sorted(dealt[: spec.problems], key=lambda entry: int(entry[0].id)), known, examples


def _check_examples(spec: "TaskEval", problem: Problem, examples: Sequence[Problem]) -> None:
    if len(examples) < spec.shots:
        raise InputError(f"there are only {len(examples)} examples for {problem.standard}. Lower `shots`.")
    if spec.explanations != "without" and not all(example.explanation for example in examples):
        raise InputError(
            "the examples have no explanations. Add an `explanation` column, or take them from a task, "
            "as in `examples: graded`."
        )


def _prompt(
    spec: "TaskEval", chat: list[Message], examples: Sequence[Problem], explain: bool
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
