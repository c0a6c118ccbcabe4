"""Asking a language model, whether it runs here or behind an endpoint, and never twice for one answer."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forklab.model.size import REPLY_CAP
from forklab.study.assistant import Assistant
from forklab.text.answer import AnswerFault, ModelAnswer
from forklab.text.model_files import with_bases
from forklab.wording import counted

_SAVE_EVERY = 64


def ask(
    assistant: Assistant,
    questions: Sequence[str],
    is_readable: Callable[[ModelAnswer], bool],
    cache: Path | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[list[ModelAnswer], int]:
    """Each question's answer, and how many distinct questions were not in the `cache` file.

    An answer has no fault if and only if it is readable. Only readable answers are cached, as they arrive.
    """
    identity = _identity(assistant)
    keys = {text: hashlib.sha256(json.dumps([identity, text]).encode()).hexdigest() for text in questions}
    saved = {key: ModelAnswer(text) for key, text in _cached(cache) if is_readable(ModelAnswer(text))}
    answers = {question: saved[key] for question, key in keys.items() if key in saved}
    missing = [question for question in keys if question not in answers]

    def keep(question: str, answer: ModelAnswer) -> None:
        fault = None if is_readable(answer) else answer.fault or AnswerFault.UNREADABLE
        answers[question] = replace(answer, fault=fault)
        if cache and not fault:
            with cache.open("a") as file:
                # The newline comes first, to end a line that a killed run left half written.
                file.write("\n" + json.dumps({keys[question]: answer.text}))
        progress(len(answers) - len(keys) + len(missing), len(missing))

    if missing and cache:
        cache.parent.mkdir(parents=True, exist_ok=True)
    if missing and assistant.endpoint:
        from forklab.text.endpoint import ask_endpoint

        ask_endpoint(assistant, missing, keep)
    elif missing:
        _ask_locally(assistant, missing, keep)
    return [answers[question] for question in questions], len(missing)


def describe_faults(answers: Iterable[ModelAnswer]) -> list[str]:
    """A sentence for each reason why some answers could not be read."""
    failed = [answer for answer in answers if answer.fault]
    details = {answer.fault: f" ({answer.detail})" for answer in failed if answer.detail}
    return [
        f"No answer to {counted(count, 'question')}: {fault.value}{details.get(fault, '')}."
        for fault, count in Counter(answer.fault for answer in failed if answer.fault).items()
    ]


def _ask_locally(
    assistant: Assistant, questions: list[str], keep: Callable[[str, ModelAnswer], None]
) -> None:
    from forklab.model.device import choose_compute
    from forklab.model.load import load_model
    from forklab.model.sample import Sampling, sample
    from forklab.model.scorer import Scorer
    from forklab.text.tokenizer import load_renderer

    scorer = Scorer(load_model(assistant.model, assistant.revision, dequantise=False), choose_compute())
    renderer = load_renderer(assistant.model, assistant.revision)
    limit = assistant.max_new_tokens and assistant.max_new_tokens + assistant.reasoning_tokens
    sampling = Sampling(limit, renderer.stop_ids, cap=REPLY_CAP + assistant.reasoning_tokens)

    def encode(question: str) -> list[int]:
        if not assistant.raw_prompt:
            return renderer.prompt([{"role": "user", "content": question}])
        start = renderer.tokenizer.bos_token
        return renderer.tokenizer.encode(
            question,
            add_special_tokens=not (start and question.startswith(start)),
            split_special_tokens=False,
            verbose=False,
        )

    by_length = sorted(questions, key=len, reverse=True)
    for start in range(0, len(questions), _SAVE_EVERY):
        prompts = {question: encode(question) for question in by_length[start : start + _SAVE_EVERY]}
        for question, prompt in list(prompts.items()):
            room = sampling.limit(prompt, scorer.context)
            if scorer.context and len(prompt) + room - 1 > scorer.context:
                sizes = f"{len(prompt)} + {room} tokens, and a context of {scorer.context}"
                keep(question, ModelAnswer("", AnswerFault.TOO_LONG, sizes))
                del prompts[question]
        for question, reply in zip(prompts, sample(scorer, list(prompts.values()), sampling), strict=True):
            text = renderer.decode(reply.tokens, prompts[question])
            keep(question, ModelAnswer(text, None if reply.finished else AnswerFault.CUT))


def _identity(assistant: Assistant) -> list[Any]:
    """Everything besides the question that decides a reply, including the state of a local model's files."""
    parts = [] if assistant.endpoint else with_bases(assistant.model, assistant.revision)
    files = [file for part in parts for file in sorted(Path(part.location).glob("*.*"))]
    state = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    identity = [assistant.model, assistant.revision, assistant.endpoint, assistant.max_new_tokens, state]
    # As in a node's key, these settings count only when they differ from their defaults.
    optional = {"temperature", "reasoning_tokens", "reasoning_effort", "raw_prompt"}
    return [*identity, *assistant.model_dump(include=optional, exclude_defaults=True).items()]


def _cached(cache: Path | None) -> Iterator[tuple[str, str]]:
    for line in cache.read_bytes().splitlines() if cache and cache.exists() else ():
        try:
            yield from json.loads(line).items()
        except ValueError:
            continue
