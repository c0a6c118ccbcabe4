"""How a chat template lays out prompts and replies. This works on text alone, so planning can use it too.

A reply is found by rendering the chat up to it and no further, so a template that rewrites earlier turns
cannot move the loss mask.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from forklab.errors import InputError
from forklab.tasks.reasoning import (
    CLOSE,
    OPEN,
    after_reasoning,
    leaves_reasoning_open,
    with_opening,
)
from forklab.text.special_tokens import REASONING_TAGS, any_of
from forklab.text.template import REASONING_FIELDS, Message, Render

# Two keys of a message are forklab's own. They let a chat stay one list wherever it is stored or passed.
ARGUMENTS = "template_arguments"  # On the first turn: `tools` and the template's other arguments.
UNSCORED = "unscored"  # True on a reply that is only context.
# A turn's text fields besides its content, which a template must show if a row has them.
TEXT_FIELDS = ("name", "functions", "function_calls", "tools")

PROBE_QUESTION, PROBE_REPLY = "Hello", "Forklab0probe"
_PROBE_THOUGHT = "Forklab0thought"
_UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]]*$")
_REASONING_TAG = any_of(REASONING_TAGS)
_ADVICE = "set base.chat_template to one that shows it"


@dataclass(frozen=True)
class RenderedReply:
    context: str  # The model reads this, and is scored on `body` and `stop`.
    body: str
    stop: str
    shortened: bool = False  # Whether the template left out a part of the reply's content.


class ChatFormat:
    def __init__(self, render: Render, template: str, eos: str, added_tokens: Collection[str]) -> None:
        self._render, self._template = render, template
        self._marker = any_of(token for token in added_tokens if token.strip())
        self._check_outline = lru_cache(4096)(self._check_outline_json)
        question = [{"role": "user", "content": PROBE_QUESTION}]
        _, asked, prompt = self.render(question, True).rpartition(PROBE_QUESTION)
        whole = self.render([*question, {"role": "assistant", "content": PROBE_REPLY}], False)
        before, answered, self._after = whole.partition(PROBE_REPLY)
        if not (asked and answered):
            raise InputError("The chat template leaves out a turn's text. Set base.chat_template: default.")
        before = before.rpartition(PROBE_QUESTION)[2]
        shared = prompt if before.startswith(prompt) else _UNFINISHED_TAG.sub("", _common(prompt, before))
        question_end = self.render(question, False).rpartition(PROBE_QUESTION)[2]
        # The start of an assistant's turn that the sampling prompt and a written reply have in common.
        self._header = shared[len(_common(shared, question_end)) :] or shared
        end = self._marker.search(self._after)
        self.stop = end[0] if end else eos
        # What the template writes around a plain reply, after the prompt and before the stop token.
        self.opening = before[len(shared) :]
        self.closing = self._after[: end.start()] if end else self._after.rstrip()

    def prompt(self, messages: Sequence[Message]) -> str:
        self._check(messages, None)
        return self.render(messages, True)

    def reply(self, messages: Sequence[Message], reply: Message) -> RenderedReply:
        self._check(messages, reply)
        context, rest = self._split(messages, reply)
        written = context[context.rfind(self._header) :] + rest
        shortened = any(part.strip() not in written for part in _REASONING_TAG.split(reply["content"]))
        if rest.endswith(self._after):
            return RenderedReply(context, rest.removesuffix(self._after) + self.closing, self.stop, shortened)
        # A tool call may end with a token of its own.
        rest = rest.rstrip()
        last = next((end for end in self._marker.finditer(rest) if end.end() == len(rest)), None)
        body, stop = (rest[: last.start()], last[0]) if last else (rest, self.stop)
        return RenderedReply(context, body, stop, shortened)

    def content(self, sampled: str, prompt_end: str = "") -> str:
        """A sampled reply without what the template writes around every reply.

        Its reasoning is marked so that `tasks.reasoning` finds it without the prompt or the template.
        """
        if self._own_reasoning_markup:
            start, end = self._own_reasoning_markup
            opened = start if prompt_end.rstrip().endswith(start) else ""
            if (whole := (opened + sampled).lstrip()).startswith(start):
                sampled = OPEN + whole.removeprefix(start).replace(end, CLOSE, 1)
        sampled = with_opening(sampled, prompt_end)
        return sampled.strip().removeprefix(self.opening.strip()).removesuffix(self.closing.strip()).strip()

    @cached_property
    def _own_reasoning_markup(self) -> tuple[str, str] | None:
        """What the template writes before and after reasoning, unless `tasks.reasoning` knows that markup."""
        question = [{"role": "user", "content": PROBE_QUESTION}]
        reply = {"role": "assistant", "content": PROBE_REPLY, "reasoning_content": _PROBE_THOUGHT}
        try:
            whole = self.render([*question, reply], False).rpartition(PROBE_QUESTION)[2]
        except InputError:
            return None
        before, _, rest = whole.partition(_PROBE_THOUGHT)
        end, answered, _ = rest.partition(PROBE_REPLY)
        prompt = self.render(question, True).rpartition(PROBE_QUESTION)[2]
        start = before[len(_UNFINISHED_TAG.sub("", _common(prompt, before))) :].strip()
        end = end.replace(self.stop, "").strip()  # A sampled reply has lost its stop tokens.
        if not start and end and end in self.opening:
            # Every reply closes reasoning that the prompt opens, so the prompt's last word is the markup.
            start = "".join(prompt.split()[-1:])
        is_known = leaves_reasoning_open(start) and after_reasoning(start + rest).strip()
        return (start, end) if answered and start and end and not is_known else None

    def render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        turns, arguments = list(map(self._for_template, messages)), messages[0].get(ARGUMENTS, {})
        try:
            return self._render(turns, add_generation_prompt=add_generation_prompt, **arguments)
        except Exception as error:  # A template is a program, and can raise any error.
            raise InputError(
                f"the chat template fails: {error}. Change the turns, or set base.chat_template: default."
            ) from None

    def _split(self, messages: Sequence[Message], reply: Message) -> tuple[str, str]:
        """The text before the reply, and the template's rendering of the reply."""
        prompt, whole = self.render(messages, True), self.render([*messages, reply], False)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The prompt may open a block, such as <think>, that the template leaves out of this reply.
        head, header, prefill = prompt.rpartition(self._header) if self._header else ("", "", "")
        context = head + header if header else self.render(messages, False)
        if whole.startswith(context):
            return context, whole[len(context) :]
        # Or the prompt closes an empty block, which this reply fills.
        shared = _UNFINISHED_TAG.sub("", _common(context, whole)[len(head) :])
        if header and shared:
            return head + shared, whole[len(head + shared) :]
        # Once it is answered, the template rewrites the history. The model will see it as sampling does.
        other = self.render([*messages, {"role": "assistant", "content": "\ufdd0"}], False)
        start = whole.rfind(header, 0, len(_common(whole, other)))
        if not header or start < 0:
            raise InputError(
                "the chat template does not show where the reply starts. Set base.chat_template: default."
            )
        rest = whole[start + len(header) :]
        return (prompt, rest[len(prefill) :]) if rest.startswith(prefill) else (context, rest)

    def _for_template(self, turn: Message) -> Message:
        turn = {key: value for key, value in turn.items() if key not in (ARGUMENTS, UNSCORED)}
        if "reasoning_content" in turn:  # Templates differ in the name that they read.
            turn |= dict.fromkeys(REASONING_FIELDS, turn["reasoning_content"])
        if "tool_calls" in turn:
            turn["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": self._arguments(call["function"])}}
                for call in turn["tool_calls"]
            ]
        return turn

    def _arguments(self, function: dict[str, Any]) -> Any:
        """Some templates take a call's arguments as JSON text, and others would encode that text again."""
        arguments = function["arguments"]
        if type(arguments) in self._argument_types or not self._argument_types:
            return arguments
        return (
            json.loads(arguments) if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )

    @cached_property
    def _argument_types(self) -> set[type]:
        """The forms of a call's arguments that can go to the template as they are."""
        as_mapping = {"key": PROBE_REPLY}
        mapping, text = self._with_call(as_mapping), self._with_call(json.dumps(as_mapping))
        types: set[type] = {dict} if PROBE_REPLY in mapping else set()
        # A template with a syntax of its own for calls may print text too, but not in that syntax.
        if json.dumps(as_mapping) in text and (text == mapping or not types or repr(as_mapping) in mapping):
            types.add(str)
        return types

    def _with_call(self, arguments: str | dict[str, str]) -> str:
        call = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": arguments}}
        chat = [
            {"role": "user", "content": PROBE_QUESTION},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return self._render(chat, add_generation_prompt=False)
        except Exception:  # A template may fail on either form, with any error.
            return ""

    def _check(self, messages: Sequence[Message], reply: Message | None) -> None:
        """Refuses a chat of which the template drops something that the reply depends on."""
        arguments = messages[0].get(ARGUMENTS, {})
        for name in arguments:
            if name in ("tools", "documents"):
                others = {key: value for key, value in arguments.items() if key != name}
                without = [messages[0] | {ARGUMENTS: others}, *messages[1:]]
                shown, field = self.render(messages, True) != self.render(without, True), name
            else:
                shown, field = name in re.findall(r"\w+", self._template), "chat_template_kwargs"
            if not shown:
                raise InputError(
                    f"the chat template makes no use of '{name}'. Set base.chat_template to one that does, "
                    f"or add `ignore: {field}` to the source."
                )
        outline = [_outline(turn, n) for n, turn in enumerate([*messages, reply] if reply else messages, 1)]
        outline[0][ARGUMENTS] = arguments
        self._check_outline(json.dumps(outline), reply is not None)

    def _check_outline_json(self, encoded: str, has_reply: bool) -> None:
        outline = json.loads(encoded)
        text = "".join(self._split(outline[:-1], outline[-1])) if has_reply else self.render(outline, True)
        for number, turn in enumerate(outline, 1):
            for field, value in _required(turn, has_reply and number == len(outline)):
                if value.casefold() in text.casefold():
                    continue
                place = f"the {turn['role']} turn (message {number})"
                raise InputError(
                    f"the chat template leaves out {place}. Remove the turn, or {_ADVICE}."
                    if field == "content"
                    else f"the chat template leaves out the '{field}' of {place}. "
                    f"Add `ignore: {field}` to the source, or {_ADVICE}."
                )


def scored_turns(messages: Sequence[Message]) -> list[int]:
    """The places of the replies to learn. An opening greeting answers nothing, so it is not one."""
    return [
        index
        for index, turn in enumerate(messages)
        if index and turn["role"] == "assistant" and not turn.get(UNSCORED)
    ]


def _outline(turn: Message, number: int) -> Message:
    """The turn with a unique word for each of its texts, which shows whether a template prints that text."""
    outline: Message = {"role": turn["role"], "content": ""}
    for field in ("content", "reasoning_content", *TEXT_FIELDS):
        if turn.get(field, "").strip():
            outline[field] = f"forklab{number}{field}0"
    if "tool_call_id" in turn:
        outline["tool_call_id"] = turn["tool_call_id"]
    if "tool_calls" in turn:
        outline["tool_calls"] = [
            call | {"function": {"name": f"forklab{number}call{index}x", "arguments": {"key": "value"}}}
            for index, call in enumerate(turn["tool_calls"])
        ]
    return outline


def _required(turn: Message, is_reply: bool) -> Iterator[tuple[str, str]]:
    for call in turn.get("tool_calls", ()):
        yield "tool_calls", call["function"]["name"]
    # Templates forget earlier reasoning on purpose, and some count the text beside a tool call as such.
    if is_reply or "tool_calls" not in turn:
        yield "content", turn["content"]
    if is_reply:
        yield "reasoning_content", turn.get("reasoning_content", "")
    if turn["role"] != "tool":  # A tool's name only repeats that of the call.
        yield from ((field, turn[field]) for field in TEXT_FIELDS if field in turn)


def _common(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071
