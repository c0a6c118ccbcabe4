"""Views of a row as a document, a chat, a prompt, a problem or labelled replies, whatever its layout."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from forklab.data.layouts.columns import find_column, holds_text
from forklab.data.layouts.ids import holds_ids
from forklab.data.layouts.questions import (
    ANSWER_KEYS,
    PASSAGES,
    ItemText,
    Options,
    answer_column,
    answer_letter,
    options_of,
    passage_columns,
    passage_of,
    span_answers,
    whole_question,
)
from forklab.data.layouts.roles import (
    CHOSEN,
    CONTEXT,
    MESSAGES,
    PROMPT,
    QUESTION,
    REJECTED,
    REPLY,
    TEXT,
    as_pair,
    as_reply,
    for_template,
    is_empty,
    is_pair,
    maps_reply,
    prompt_turns,
    read_pair,
    turns_of,
    unrecognised,
    up_to_user,
    with_system,
)
from forklab.data.layouts.turns import (
    NOT_TO_LEARN,
    FieldError,
    as_verdict,
    decode_cell,
    is_given,
    is_transcript,
    message,
    with_arguments,
    with_scoring,
)
from forklab.data.rows import (
    DroppedRow,
    Row,
    as_boolean,
    bad_row_handler,
    column_key,
    column_text,
    excerpt,
    keyword,
)
from forklab.errors import InputError
from forklab.tasks.problems import QUESTION_COLUMNS, Problem, problem_from_fields
from forklab.text.chat_format import ARGUMENTS, UNSCORED, scored_turns
from forklab.text.template import REASONING_FIELDS, Message

T = TypeVar("T")

LABELS = ("label", "kto_tag")

_UNFINISHED = ("ctx", "sentence", "continuation")  # HellaSwag and WinoGrande ask no question.
_ANSWER = ("answer", "ground_truth", "reference_answer", "solution")


def view_rows(
    rows: Iterable[Row],
    view: Callable[[Row], T],
    skip_bad_rows: bool,
    skipped: Counter[str],
    whole: bool = True,
) -> Iterator[tuple[Row, T]]:
    """Yields each row with its view. Dropped rows are counted in `skipped`, as are bad rows if allowed.

    A `whole` source must have a row that can be used, while a piece of one need not.
    """
    on_bad_row = bad_row_handler(skip_bad_rows, skipped)
    first_error, usable = None, False
    for row in rows:
        try:
            viewed = view(row)
        except InputError as error:
            first_error = first_error or error
            if isinstance(error, DroppedRow):
                skipped[error.reason] += 1
            else:
                on_bad_row(error)
        else:
            usable = True
            yield row, viewed
    if whole and not usable:
        raise InputError(f"No row can be used. The first: {first_error}" if first_error else "No rows found.")


def as_document(row: Row) -> str:
    """The text or, for a chat or pair, its turns (with the chosen reply) between blank lines."""
    if column := text_column(row):
        text = column_text(row, column)
    elif holds_ids(row):
        raise InputError(
            f"{row.origin}: it holds token ids and no text, so only a pretrain or sft stage can read it. "
            "Set base.tokenizer to the tokenizer that made them, and give evals and filters text."
        )
    elif segments := as_segments(row):
        text = "".join(text for text, _ in segments)
    else:
        turns = read_conversation(row)
        if not any(turn["role"] == "assistant" for turn in turns) and not row.roles & {*MESSAGES, *PROMPT}:
            raise unrecognised(row, "text", "columns: {text: NAME}` or `template")
        text = "\n\n".join(turn["content"] for turn in turns if turn["content"].strip())
    if not text.strip():
        raise DroppedRow(row, "empty text")
    return text


def as_training_document(row: Row) -> str:
    """As `as_document`, but a chat keeps its tools, reasoning and calls, and may not ask to skip a turn."""
    if text_column(row):
        return as_document(row)
    text, segments = as_document(row), as_segments(row)
    turns = [] if segments else with_arguments(row, with_scoring(read_conversation(row), row.origin))
    if any(turn.get(UNSCORED) for turn in turns) or not all(scored for _, scored in segments):
        raise FieldError(
            f"{row.origin}: a part of it is {NOT_TO_LEARN} (by `weight`, `label` or the like), and "
            "pretraining scores all of a document. Use an sft stage, or `ignore` the flag in the source."
        )
    parts = []
    for turn in turns:
        calls = [call["function"] for call in turn.get("tool_calls", ())]
        parts += [turn.get(ARGUMENTS, {}).get(name) for name in ("tools", "documents")]
        parts += [turn.get("reasoning_content"), turn["content"], *calls]
    texts = (
        part if isinstance(part, str) else json.dumps(part, ensure_ascii=False) for part in parts if part
    )
    return "\n\n".join(part for part in texts if part.strip()) or text


def text_column(row: Row) -> str | None:
    """The column that holds the row's document, or None if the document is made from a chat."""
    column = find_column(row, TEXT)
    return column if column in row.roles or not row.roles & {*MESSAGES, *PROMPT, *REPLY} else None


def as_segments(row: Row) -> list[tuple[str, bool]]:
    """The texts of axolotl's template-free layout and whether each is scored, or nothing for other rows."""
    if row.get("segments") is None or find_column(row, (*MESSAGES, *PROMPT, *CONTEXT, *CHOSEN, *TEXT)):
        return []
    where = row.where("segments")
    segments = decode_cell(row.get("segments"), where)
    if not isinstance(segments, list) or not all(isinstance(segment, dict) for segment in segments):
        raise InputError(f'{where}: expected a list like [{{"label": true, "text": …}}].')
    parts = [Row(segment, where) for segment in segments]
    return [(column_text(part, "text"), as_boolean(part.need("label"), where)) for part in parts]


def question_of(messages: list[Message]) -> str:
    """The last thing that the user said."""
    return next(turn["content"] for turn in reversed(messages) if turn["role"] == "user")


def as_chat(row: Row) -> list[Message]:
    """A conversation that ends with an assistant turn. Replies that are only context are marked."""
    if "text" in row.roles and len(row.roles) == 1 and not is_transcript(row.get("text")):
        raise InputError(
            f"{row.origin}: one text does not say where the reply starts. "
            "Give `columns` or `template` a `prompt` and a `completion`."
        )
    turns = read_conversation(row)
    if not turns or (turns[-1]["role"] != "assistant" and find_column(row, MESSAGES) is None):
        raise unrecognised(row, "prompt and reply", "columns: {prompt: NAME, completion: NAME}")
    if turns[-1]["role"] != "assistant":
        raise InputError(f"{row.origin}: the chat ends with a {turns[-1]['role']} turn. Add the reply.")
    up_to_user(row, turns)
    if is_empty(turns[-1]):
        raise InputError(f"{row.origin}: the reply is empty. Complete or remove the row.")
    turns = with_scoring(turns, row.origin)
    if not scored_turns(turns):
        raise DroppedRow(row, NOT_TO_LEARN)
    return for_template(row, turns)


def as_prompt(row: Row) -> list[Message]:
    """A conversation up to its last user turn, or to a tool's result that is still unanswered."""
    text = find_column(row, TEXT)
    turns = [] if text in row.roles and not row.roles & {*MESSAGES, *PROMPT} else prompt_turns(row)
    if not turns and text is not None:
        turns = with_system(row, turns_of(row, text, "user"))
        if turns[-1]["role"] == "user":
            turns[-1]["content"] = whole_question(row, text, turns[-1]["content"])
    elif not turns and find_column(row, CHOSEN):
        turns = read_pair(row).prompt
    if not turns:
        raise unrecognised(row, "prompt", "columns: {prompt: NAME}")
    return for_template(row, up_to_user(row, turns))


def as_question(row: Row) -> list[Message]:
    """The prompt of a row that also has an answer to check, or nothing if it has no prompt."""
    turns = prompt_turns(row, QUESTION)
    return for_template(row, up_to_user(row, turns)) if turns else []


def as_item(row: Row) -> ItemText:
    """All the text that a row poses, in the parts that a corpus may hold by themselves."""
    options, passages = options_of(row) or Options([], [], ()), passage_columns(row)
    is_asked = find_column(row, (*MESSAGES, *PROMPT))
    if not (is_asked or find_column(row, (*CONTEXT, *TEXT))) and (start := find_column(row, _UNFINISHED)):
        text = column_text(row, start)
        return ItemText(text, passage_of(row, text, passages), "\n".join(options.texts))
    contexts = CONTEXT if is_asked else ()  # By itself, an `input` is the question.
    parts = set(map(row.column, (*passages, *contexts, *options.columns)))
    bare = Row(
        {name: cell for name, cell in row.fields.items() if name not in parts}, row.origin, row.roles - parts
    )
    *earlier, question = _user_texts(as_question(bare) or as_prompt(bare))
    turns = as_question(row) or as_prompt(row)
    posed = "\n\n".join(_user_texts(turns))

    def shown(columns: tuple[str, ...]) -> list[str]:
        texts = (passage_of(row, "\n\n".join([*earlier, question]), (column,)) for column in columns)
        return [text for text in texts if text and text in posed]

    return ItemText(
        question=re.sub(r"^Question:\s*", "", question),
        passage="\n\n".join([*shown(passages), *earlier]),
        options="" if all(holds_text(question, text) for text in options.texts) else "\n".join(options.texts),
        context="\n\n".join(shown(contexts)),
        system=turns[0]["content"] if turns[0]["role"] == "system" else "",
    )


def _user_texts(turns: list[Message]) -> list[str]:
    return [turn["content"] for turn in turns if turn["role"] == "user"]


def as_searchable(row: Row) -> str:
    """All the text that training could take from a row, rejected replies included, for overlap checks."""
    pending: list[Any] = [row.fields["text"] if row.roles == {"text"} else row.fields]
    texts = []
    while pending:
        value = pending.pop()
        if isinstance(value, str) and value.startswith(('["', "[{")):
            with suppress(InputError):
                value = decode_cell(value, row.origin)
        if isinstance(value, dict):
            value = [inner for key, inner in value.items() if key not in ("role", "from")]
        if isinstance(value, list):
            pending += reversed(value)
        elif isinstance(value, str):
            texts.append(value)
    if len(texts) > 1 and (find_column(row, (*PASSAGES, *CONTEXT)) or options_of(row)):
        with suppress(InputError):  # Its columns may be in another order than an item's parts.
            texts.append(as_item(row).whole)
    return "\n\n".join(dict.fromkeys(texts))


def read_conversation(row: Row) -> list[Message]:
    turns, reply, text = prompt_turns(row), answer_column(row), find_column(row, TEXT)
    if turns and reply in row.roles:
        turns = up_to_user(row, turns)
    if turns and turns[-1]["role"] == "assistant":
        return _with_reasoning(row, turns)
    if is_pair(row) and (find_column(row, REPLY) is None or "chosen" in row.roles):
        pair = read_pair(row)
        return [*pair.prompt, as_reply(pair.chosen)]
    if turns and reply is not None:
        letter = answer_letter(row, reply)
        replies = [message("assistant", letter)] if letter else turns_of(row, reply, "assistant")
        return _with_reasoning(row, turns + replies)
    if turns and (spans := span_answers(row)):
        return [*turns, message("assistant", spans[0])]
    if not turns and text is not None and is_transcript(row.fields[text]):
        return turns_of(row, text, "user")
    return turns


def _with_reasoning(row: Row, turns: list[Message]) -> list[Message]:
    """Gives the last reply the reasoning that the row keeps in a column beside it."""
    column = find_column(row, REASONING_FIELDS)
    thought = row.fields[column] if column else None
    # A study that names the reply's column may be leaving out a column of reasoning on purpose.
    if maps_reply(row) and column not in (*row.roles, "reasoning_content"):
        return turns
    if not isinstance(thought, str) or keyword(thought) in ("on", "off"):  # "on" and "off" are a mode.
        return turns
    if is_pair(row) or any(holds_text(turn["content"], thought) for turn in turns):
        return turns
    return [*turns[:-1], {"reasoning_content": thought} | turns[-1]]


@dataclass(frozen=True)
class LabelledReply:
    """A reply that is desirable or undesirable by itself, as KTO reads it."""

    prompt: list[Message]
    reply: str | Message
    desirable: bool


def as_unpaired(row: Row) -> list[LabelledReply]:
    """A chat's last reply with the row's label, or both sides of a pair."""
    column = find_column(row, LABELS)
    is_labelled = maps_reply(row) or (column and not find_column(row, CHOSEN) and find_column(row, REJECTED))
    if is_pair(row) and ("chosen" in row.roles or not is_labelled):
        pair = as_pair(row)
        return [
            LabelledReply(pair.prompt, pair.chosen, True),
            LabelledReply(pair.prompt, pair.rejected, False),
        ]
    if column is None:
        raise unrecognised(row, "label, nor chosen and rejected", "columns: {label: NAME}")
    *prompt, reply = as_chat(row)
    if reply.get(UNSCORED):
        raise DroppedRow(row, NOT_TO_LEARN)
    return [LabelledReply(prompt, reply, as_verdict(row.need(column), row.where(column)))]


def as_problem(row: Row) -> tuple[Problem, list[Message]]:
    """The problem, with the answer to check replies against, and the chat that poses it."""
    fields = {column_key(name): value for name, value in row.fields.items()}
    # A blank cell gives way to the next column that can hold the question.
    filled = {
        name: value
        for name, value in row.fields.items()
        if column_key(name) not in QUESTION_COLUMNS or is_given(value)
    }
    messages = as_question(Row(filled, row.origin, row.roles & filled.keys()))
    if messages:
        fields["question"] = question_of(messages)
    problem = problem_from_fields(fields | _answer(row, fields), row.origin)
    if messages == [message("user", fields.get("question", ""))] or not messages:
        messages = [message("user", problem.prompt)]
    return problem, messages


def _answer(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    if "answer" not in row.roles and not is_given(fields.get("answer")) and fields.get("reward_model"):
        where = row.where("reward_model")
        reward = decode_cell(fields["reward_model"], where)
        if not isinstance(reward, dict) or reward.get("style") not in (None, "rule"):
            raise InputError(
                f"{where}: {excerpt(reward)} is not a rule with a `ground_truth`. Give the stage a `reward`."
            )
        truth = reward.get("ground_truth")
        return {"answer": truth[0] if isinstance(truth, list) and len(truth) == 1 else truth}
    # A worked solution must not stand in for the blank cell of a row that has an answer column.
    names = (*ANSWER_KEYS, *_ANSWER) if options_of(row) else _ANSWER
    column = next(filter(None, map(row.column, sorted(names, key=lambda name: name not in row.roles))), None)
    if column is None and (spans := span_answers(row)):
        if len(spans) > 1:
            raise InputError(
                f"{row.where('answers')}: it has {len(spans)} right answers, and a problem takes one. "
                "Keep one, or score the replies with a function."
            )
        return {"answer": spans[0]}
    return {"answer": answer_letter(row, column) or row.fields[column]} if column else {}
