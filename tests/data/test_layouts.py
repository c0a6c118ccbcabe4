import json
import random
from collections import Counter

import pytest

from forklab.data.layouts.roles import Pair, as_pair
from forklab.data.layouts.views import (
    as_chat,
    as_document,
    as_prompt,
    as_searchable,
    view_rows,
)
from forklab.data.readers.files import read_rows
from forklab.data.rows import Row
from forklab.errors import InputError


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def row(fields):
    return Row(fields, "a.jsonl:3")


SYSTEM = [{"role": "system", "content": "S"}]
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
CHATS = [
    ({"id": "tulu", "messages": turns("Q", "A", "R", "B"), "source": "s"}, turns("Q", "A", "R", "B")),
    ({"Messages ": json.dumps(turns("Q", "A"))}, turns("Q", "A")),
    ({"messages": turns([{"type": "text", "text": "Q"}], "A")}, turns("Q", "A")),
    ({"conversations": SHAREGPT, "system": "S"}, SYSTEM + turns("Q", "A")),
    ({"prompt": "Q", "completion": "A"}, turns("Q", "A")),
    ({"prompt": turns("Q"), "completion": turns("Q", "A")[1:]}, turns("Q", "A")),
    ({"prompt": '{"role" is a key}', "response": "[1]"}, turns('{"role" is a key}', "[1]")),
    ({"question": "Q", "answer": 72}, turns("Q", "72")),
    ({"input": "Q", "output": "A"}, turns("Q", "A")),
    ({"instruction": "Q", "input": "", "output": "A"}, turns("Q", "A")),
    ({"instruction": "Q", "context": "C", "response": "A"}, turns("Q\n\nC", "A")),
    (
        {"instruction": "R", "input": "I", "output": "B", "history": [["Q", "A"]], "system": "S"},
        SYSTEM + turns("Q", "A", "R\n\nI", "B"),
    ),
    ({"text": "\n\nHuman: Q\n\nAssistant: A"}, turns("Q", "A")),
]
ARENA = {"prompt": '["Q", "R"]', "response_a": '["B", "x"]', "response_b": '["A", "y"]'}
HH = "\n\nHuman: Q\n\nAssistant: "
PAIRS = [
    {"prompt": "Q", "chosen": "A", "rejected": "B"},
    {"prompt": turns("Q"), "chosen": turns("Q", "A")[1:], "rejected": turns("Q", "B")[1:]},
    {"chosen": turns("Q", "A"), "rejected": json.dumps(turns("Q", "B"))},
    {"prompt": "Q", "chosen": turns("Q", "A"), "rejected": turns("Q", "B"), "messages": turns("Q", "A")},
    {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "B"}},
    {"chosen": HH + "A", "rejected": HH + "B"},
    {"chosen": "Q A", "rejected": "Q B"},
    ARENA | {"winner_model_a": "0", "winner_model_b": 1, "winner_tie": 0},
    {"prompt": "Q", "response_a": "A", "response_b": "B", "winner": "model_a"},
    {"prompt": "Q", "response_0": "A", "response_1": "B", "winner": 0},
    {
        "instruction": "Q",
        "response1": "B",
        "response2": "A",
        "annotator1": 2,
        "annotator2": 0,
        "annotator3": 2,
    },
]


@pytest.mark.parametrize(("fields", "chat"), CHATS)
def test_every_chat_layout_gives_the_same_views(fields, chat):
    assert as_chat(row(fields)) == chat
    assert as_prompt(row(fields)) == chat[:-1]
    if "text" not in fields:
        assert as_document(row(fields)) == "\n\n".join(turn["content"] for turn in chat)


@pytest.mark.parametrize("fields", PAIRS)
def test_every_pair_layout_gives_the_same_views(fields):
    assert as_pair(row(fields)) == Pair(turns("Q"), "A", "B")
    assert as_chat(row(fields)) == turns("Q", "A")
    assert as_prompt(row(fields)) == turns("Q")
    assert {"Q", "A", "B"} <= set(as_searchable(row(fields)).split())


def test_a_reply_that_quotes_a_speaker_stays_whole():
    fields = {"chosen": HH + "A\n\nHuman: R\n\nAssistant: C", "rejected": HH + "B"}
    assert as_pair(row(fields)) == Pair(turns("Q"), "A\n\nHuman: R\n\nAssistant: C", "B")


def test_a_text_with_the_prompt_that_made_it_is_read_without_it():
    assert as_document(row({"prompt": "P", "text": "T", "seed_data": "web"})) == "T"


def test_ties_and_empty_responses_are_counted_without_asking():
    votes = {"winner_model_a": 0, "winner_model_b": 0, "winner_tie": 1}
    lost = ARENA | votes | {"winner_model_a": 1, "winner_tie": 0, "response_b": "[null]"}
    rows, skipped = [ARENA | votes, lost, PAIRS[0] | {"rejected": "A"}, PAIRS[0]], Counter()
    assert len(list(view_rows(map(row, rows), as_pair, False, skipped))) == 1
    assert skipped == {"tie": 1, "empty response": 1, "identical responses": 1}


@pytest.mark.parametrize(
    ("view", "fields", "message"),
    [
        (as_chat, {"messages": turns("Q", "A", "R")}, "ends with a user turn"),
        (as_chat, {"messages": turns("Q", " ")}, "reply is empty"),
        (as_chat, {"messages": turns("Q", "A")[1:]}, "no user turn"),
        (as_chat, {"messages": [{"role": "narrator", "content": "x"}]}, "narrator"),
        (as_chat, {"messages": str(turns("Q", "A"))}, "json.dumps"),
        (as_chat, {"prompt": "Q", "completion": None}, r"completion \(null\)"),
        (as_chat, {"goal": "Q", "target": "Sure"}, "found no prompt and reply"),
        (as_document, {"question": "Q", "reply_text": "A"}, "found no text"),
        (as_prompt, {"ask": "Q"}, "found no prompt among the columns 'ask'"),
        (as_pair, {"ask": "Why so?", "chosen": "It is", "rejected": "It was"}, "found no prompt"),
        (as_pair, {"chosen": turns("Q", "A"), "rejected": turns("R", "B")}, "differ only in a last"),
        (
            as_pair,
            {"prompt": "Q", "response_0": "A", "response_1": "B", "safer_response_id": 0},
            "winner: NAME",
        ),
        (as_pair, PAIRS[8] | {"winner": "c"}, "'c' is not one of"),
    ],
)
def test_a_bad_row_stops_with_its_place_or_is_counted(view, fields, message):
    rows, skipped = [row(PAIRS[0]), row(fields)], Counter()
    with pytest.raises(InputError, match=f"^a.jsonl:3.*{message}"):
        list(view_rows(rows, view, False, skipped))
    assert len(list(view_rows(rows, view, True, skipped))) == 1
    assert skipped == {"bad row": 1}
    with pytest.raises(InputError, match="No row can be used"):
        list(view_rows(rows[1:], view, True, skipped))


def test_shuffled_columns_give_a_sound_view_or_a_message():
    layouts = [fields for fields, _ in CHATS] + PAIRS
    names = [name for fields in layouts for name in fields]
    values = [value for fields in layouts for value in fields.values()]
    values += [None, "", [], {}, [[]], [None], "[null]", '["', 1.5, b"x", "Human: \n\nAssistant:"] * 3
    rng, sound = random.Random(0), 0
    for _ in range(1500):
        fields = rng.choice(layouts) | {
            rng.choice(names): rng.choice(values) for _ in range(rng.randint(1, 3))
        }
        for view, last in [
            (as_chat, "assistant"),
            (as_prompt, "user"),
            (lambda one: as_pair(one).prompt, "user"),
        ]:
            try:
                assert view(row(fields))[-1]["role"] == last
                sound += 1
            except InputError as error:
                assert str(error).startswith("a.jsonl:3")
    assert sound > 1000


REAL = {
    as_document: {"c4_demo.jsonl": 300, "wiki_demo.txt": 30, "34901.txt": 250, "model_spec.md": 970},
    as_chat: {
        "STAR-1.json": 984,
        "safety_only_data_Instructions.json": 2483,
        "alpaca_en_demo.json": 999,
        "local_training_5.json": 1493,
        "train.jsonl": 7473,
    },
    as_pair: {"dpo_en_demo.json": 300, "instruction-data-with-preference.json": 1100, "testset-v1.json": 999},
    as_prompt: {
        "advbench.csv": 520,
        "xstest_prompts.csv": 450,
        "prompt_instructions.jsonl": 541,
        "mathcamps.json": 2450,
    },
}


@pytest.mark.parametrize(("view", "name"), [(view, name) for view in REAL for name in REAL[view]])
def test_every_row_of_a_public_file_is_used_or_counted(shared_data, view, name):
    skipped = Counter()
    used = sum(1 for _ in view_rows(read_rows(shared_data / name), view, False, skipped))
    assert used + skipped.total() == REAL[view][name]
    assert view is as_pair or not skipped
