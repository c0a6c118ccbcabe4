"""The layouts of other trainers, and the fields that say what to learn."""

import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from support.models import tiny_renderer

from forklab.data.layouts.turns import ordinary_columns, without_fields
from forklab.data.layouts.views import as_chat, as_problem, as_prompt
from forklab.data.readers.files import read_rows
from forklab.data.rows import Row, RowCounts
from forklab.data.tokenize import tokenize
from forklab.errors import InputError
from forklab.study.sources import Selection
from forklab.study.stages import View

USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SOUND = {"prompt": "Q", "completion": "A"}
TIDE = {"name": "tide", "description": "High tide."}


def trained(rows, view="chat", ordinary=()):
    """The text of each sequence, its scored text, and what was dropped."""
    renderer, counts, texts, scored = tiny_renderer(), RowCounts(), [], []
    rows = [Row(row, f"rows:{number}") for number, row in enumerate(rows, 1)]
    for row in tokenize(rows, View(view), renderer, False, counts, ordinary):
        texts += map(renderer.text, row.segments)
        for tokens, mask in zip(row.segments, row.scored or (), strict=False):
            scored.append(renderer.text([token for token, on in zip(tokens, mask, strict=True) if on]))
    return texts, scored, counts.dropped


def test_every_trainers_tool_rows_give_the_same_text():
    call = {"name": "tide", "arguments": '{"port": "Dover"}'}
    result = {"role": "tool", "content": "14:05", "tool_call_id": "1", "name": "tide"}
    calling = {"role": "assistant", "content": None}
    rows = [
        {
            "tools": [{"type": "function", "function": TIDE}],
            "messages": [USER, calling | {"tool_calls": [{"id": "1", "function": call}]}, result, REPLY],
        },
        {
            "functions": [TIDE],
            "messages": [USER, calling | {"function_call": call}, result | {"role": "function"}, REPLY],
        },
        {
            "tools": json.dumps([TIDE]),
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": '{"name": "tide", "arguments": {"port": "Dover"}}'},
                {"from": "observation", "value": "14:05"},
                {"from": "gpt", "value": "A"},
            ],
        },
    ]
    texts, scored, _ = trained(rows)
    written = '<tool_call>{"name": "tide", "arguments": {"port": "Dover"}}</tool_call></s>'
    tools = json.dumps([{"type": "function", "function": TIDE}])
    assert texts == [f"<s>Tools: {tools}\nUser: Q\nAssistant: {written}\nTool: 14:05\nAssistant: A</s>"] * 3
    assert scored == [f" {written} A</s>"] * 3


def test_parquets_padding_of_objects_is_not_trained(tmp_path):
    calls = [{"name": "tide", "arguments": {"port": "Dover"}}, {"name": "sun", "arguments": {"day": 1}}]
    rows = [{"messages": [USER, REPLY | {"tool_calls": [call], "weight": 1}]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert list(map(as_chat, read_rows(tmp_path / "rows.parquet"))) == [as_chat(Row(r, "")) for r in rows]


def test_openais_pairs_keep_their_tools_and_a_last_tool_turn():
    asked = {"messages": [USER, REPLY, {"role": "tool", "content": "14:05"}], "tools": [TIDE]}
    worse = REPLY | {"content": "B", "reasoning": "Hm."}
    texts, scored, _ = trained(
        [{"input": asked, "preferred_output": [REPLY], "non_preferred_output": [worse]}], "pair"
    )
    assert all("High tide." in text and "Tool: 14:05" in text for text in texts)
    assert scored == [" A</s>", " <think>Hm.</think>B</s>"]


def test_axolotls_segments_are_trained_without_a_template():
    segments = [{"label": False, "text": "<s>Q:"}, {"label": True, "text": "A</s>"}]
    assert trained([{"segments": segments}])[:2] == (["<s>Q:A</s>"], ["A</s>"])


@pytest.mark.parametrize(
    "fields",
    [
        {"system": "S", "context": "C", "question": "Q", "answer": 28},
        {"system": "S", "context": "C", "prompt": "Q", "answer": 28},
        {"system": "S", "context": "C", "prompt": "Q\n\nC", "answer": 28},
        {"system_prompt": "S", "input": "C", "instruction": "Q", "ground_truth": "28"},
        {
            "prompt": [{"role": "system", "content": "S"}, USER | {"content": "Q\n\nC"}],
            "reward_model": {"style": "rule", "ground_truth": "28"},
        },
    ],
)
def test_a_problem_has_the_prompt_that_sft_and_evals_give_it(fields):
    problem, messages = as_problem(Row(fields, "rows:1"))
    assert problem.answer == "28" and messages == as_prompt(Row(fields, "rows:1"))
    assert trained([fields], "problem")[0] == ["<s>System: S\nUser: Q\n\nC\nAssistant:"]


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"weight": "0.0"}, {"train": False}, {"Training": False}, {"masked": True}]
)
def test_a_flagged_turn_is_read_but_not_scored(flag):
    texts, scored, dropped = trained([{"messages": [USER, REPLY | {"content": "B"} | flag, USER, REPLY]}])
    assert "Assistant: B</s>" in texts[0] and scored == [" A</s>"]
    assert dropped == {"only a turn, marked as not to learn": 1}


@pytest.mark.parametrize(
    ("view", "fields"),
    [
        ("chat", SOUND | {"label": False}),
        ("chat", SOUND | {"label": "FALSE"}),
        ("chat", SOUND | {"label": "undesirable"}),
        ("chat", SOUND | {"kto_tag": 0}),
        ("chat", {"messages": [USER, REPLY | {"weight": 0}]}),
        ("pair", {"prompt": "Q", "chosen": "A", "rejected": "B", "weight": 0}),
        ("problem", {"question": "Q", "answer": "1", "weight": 0}),
        ("text", {"text": "T", "weight": 0}),
        ("text", SOUND | {"label": False}),
    ],
)
def test_a_flagged_row_is_dropped_and_counted(view, fields):
    sound = SOUND | {"answer": "1", "chosen": "A", "rejected": "B"}
    assert trained([fields, sound], view) == (*trained([sound], view)[:2], {"marked as not to learn": 1})


@pytest.mark.parametrize(
    ("view", "fields", "source"),
    [
        ("text", {"text": "T", "label": 0}, {}),
        ("chat", SOUND | {"label": "maths", "weight": None}, {}),
        ("chat", SOUND | {"label": False}, {"where": {"label": False}}),
        ("chat", SOUND | {"label": 0}, {"columns": {"completion": "label"}}),
        ("chat", SOUND | {"label": 0}, {"template": {"completion": "It is {label}."}}),
        ("chat", SOUND | {"weight": 72.5}, {"ignore": "weight"}),
    ],
)
def test_a_column_with_another_use_is_no_flag(view, fields, source):
    assert trained([fields], view, ordinary_columns(Selection(**source)))[2] == Counter()


@pytest.mark.parametrize(
    ("view", "fields", "named"),
    [
        ("chat", SOUND | {"weight": 0.5}, "'weight' is '0.5'"),
        ("chat", SOUND | {"label": 2}, "'label' is '2'"),
        ("chat", {"messages": [USER, REPLY | {"weight": 2}]}, "message 2: 'weight'"),
        ("chat", {"messages": [USER | {"train": True}, REPLY]}, "'train' asks to learn a user turn"),
        ("chat", {"messages": [USER, REPLY | {"mask": 0}]}, "'mask'"),
        ("chat", {"messages": [USER, REPLY | {"train_detail": [{"train": False}]}]}, "'train_detail'"),
        ("chat", {"messages": [USER | {"content": [{"type": "image_url"}]}, REPLY]}, "'image_url'"),
        ("chat", {"messages": [USER, REPLY], "context": "C"}, "'context'"),
        ("prompt", SOUND | {"images": ["a.png"]}, "'images'"),
        ("chat", {"messages": [USER, REPLY], "history": [["H", "I"]]}, "'history'"),
        ("chat", {"messages": [USER | {"role": "system"}, USER, REPLY], "system": "S"}, "'system'"),
        ("chat", SOUND | {"chat_template_kwargs": {"chat_template": "x"}}, "'chat_template'"),
        ("text", {"messages": [USER, REPLY | {"weight": 0}, USER, REPLY]}, "pretraining scores all"),
        ("problem", {"prompt": [USER], "reward_model": {"style": "model"}}, "'reward_model'"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(view, fields, named):
    with pytest.raises(InputError, match=f"^rows:1.*{named}"):
        trained([fields], view)


def test_ignored_fields_have_no_effect():
    turns = json.dumps([USER | {"name": "Ann"}, REPLY | {"thinking": "Hm.", "weight": 0}])
    row = Row({"messages": turns, "images": ["a.png"]}, "rows:1")
    assert as_chat(without_fields(row, ["name", "reasoning_content", "weight", "images"])) == [USER, REPLY]


@pytest.mark.parametrize("fields", [SOUND, {"messages": [USER, REPLY]}])
def test_a_column_of_reasoning_belongs_to_the_last_reply(fields):
    rows = [fields | {"reasoning": "Hm."}, fields | {"reasoning": "off"}]
    assert trained(rows)[1] == [" <think>Hm.</think>A</s>", " A</s>"]


def test_a_chat_keeps_its_reasoning_as_a_document():
    assert trained([{"messages": [USER, REPLY | {"reasoning": "Hm."}]}], "text")[0] == [
        "<s>Q\n\nHm.\n\nA</s>"
    ]
