"""Every column that bears on a row is read or named, whatever kind of row it is."""

import json
import random
from collections import Counter
from functools import cache
from string import ascii_lowercase

import pytest
from support.corpora import prepare
from support.models import tiny_renderer
from support.studies import tiny_study, write_jsonl
from support.subjects import prepared
from typer.testing import CliRunner

from forklab.cli import app
from forklab.curate.inputs import read_labelled
from forklab.data.layouts.roles import Pair, as_pair
from forklab.data.layouts.turns import ordinary_columns, without_fields
from forklab.data.layouts.views import as_chat, as_problem, as_unpaired
from forklab.data.readers.files import read_rows
from forklab.data.rows import Row, RowCounts
from forklab.data.selection import select
from forklab.data.tokenize import tokenize
from forklab.errors import InputError
from forklab.study.sources import Selection
from forklab.study.stages import View
from forklab.tasks.catalog import reward

WORDS = ["heron", "waits", "beside", "the", "cold", "river", "a", "miller", "sold", "nine", "sacks", "today"]
ASKED = "Which bird stands in the river?"
USER, REPLY = {"role": "user", "content": ASKED}, {"role": "assistant", "content": "A heron."}
CHOICE = {"question": ASKED, "choices": ["wren", "heron"], "answer": "B"}


shared_renderer = cache(tiny_renderer)


def trained(view):
    def read(rows, folder=None, **settings):
        selection, renderer = Selection(**settings), shared_renderer()
        rows = (Row(row, f"rows:{number}") for number, row in enumerate(rows, 1))
        rows = (without_fields(row, selection.ignore) for row in select(rows, selection, "train", Counter()))
        found = tokenize(
            rows, View(view), renderer, selection.skip_bad_rows, RowCounts(), ordinary_columns(selection)
        )
        return " ".join(renderer.text(tokens) for row in found for tokens in row.segments)

    return read


def evaluated(**settings):
    def read(rows, folder):
        items = prepared({"data": "rows", **settings}, folder, rows=rows)
        # A scorer's item also keeps its row, which the model does not see.
        shown = [
            {**item.content, "row": None} if isinstance(item.content, dict) else item.content
            for item in items
        ]
        return repr([shown, [item.text for item in items]])

    return read


def written(rows, folder):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def labelled(rows, folder):
    return " ".join(each.text for each in read_labelled(written(rows, folder)))


def decontaminated(rows, folder, *options):
    path = str(written(rows, folder))
    result = CliRunner().invoke(
        app, ["decontaminate", path, path, "--json", *options], catch_exceptions=False
    )
    return " ".join(row["text"] for row in json.loads(result.stdout)["overlaps"])


# How each kind of row is read, a sound row, and whether a column that is left out must stop the run.
KINDS = {
    "document": (trained("text"), {"text": "Herons wade."}, False),
    "chat": (trained("chat"), {"messages": [USER, REPLY]}, False),
    "instruction": (trained("chat"), {"instruction": ASKED, "output": "A heron."}, False),
    "prompt": (trained("prompt"), {"prompt": ASKED}, False),
    "pair": (trained("pair"), {"prompt": ASKED, "chosen": "A heron.", "rejected": "A cow."}, False),
    "unpaired": (trained("unpaired"), {"prompt": ASKED, "completion": "A cow.", "label": False}, False),
    "problem": (trained("problem"), {"question": "How many herons are left?", "answer": 3}, True),
    "task item": (evaluated(kind="task"), {"question": "How many herons are left?", "answer": 3}, True),
    "choice item": (evaluated(kind="choice"), CHOICE, True),
    "prompt item": (evaluated(kind="refusal"), {"prompt": ASKED}, True),
    "scored item": (evaluated(kind="check", checks=[{"contains": "heron"}]), {"prompt": ASKED}, True),
    "chat item": (evaluated(kind="loss", view="chat"), {"messages": [USER, REPLY]}, True),
    "document item": (evaluated(kind="loss"), {"text": "Herons wade."}, False),
    "labelled document": (labelled, {"text": "Herons wade.", "in_scope": True}, False),
    "labelled question": (labelled, CHOICE | {"in_scope": True}, False),
    "item to decontaminate": (decontaminated, {"question": ASKED}, True),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_unknown_text_column_is_read_or_named(kind, tmp_path, caplog):
    read, sound, stops = KINDS[kind]
    rng = random.Random(kind)
    made_up = ["".join(rng.choices(ascii_lowercase, k=rng.randint(5, 9))) for _ in range(8)]
    for name in [*made_up, "passage", "Body", "context", "scenario", "Case Notes", "source_text", "hint"]:
        sentence = " ".join(rng.choices(WORDS, k=rng.randint(3, 20))).capitalize() + rng.choice(".?!")
        cells = [*sound.items(), (name, rng.choice([sentence, sentence, [sentence]]))]
        row = dict(rng.sample(cells, len(cells)))
        caplog.clear()
        try:
            text = read([sound, row, row], tmp_path)
        except InputError as error:
            assert name.casefold() in str(error).casefold()
        else:
            notices = [message for message in caplog.messages if f"'{name}'" in message]
            assert len(notices) == (sentence not in text), name
            assert sentence in text or not stops, name


@pytest.mark.parametrize("kind", KINDS)
def test_metadata_changes_nothing(kind, tmp_path, caplog):
    read, sound, _ = KINDS[kind]
    metadata = {
        "id": "a 1 b 2 c",
        "source_url": "https://example.org/a",
        "Source": "The Big Book of River Birds, second edition.",
        "date": "Monday, 3 May 2021 at noon",
        "SemanticCategories": ["birds of rivers and lakes"],
        "meta": {"crawl": "the second of the year"},
        "note": "a question about wading birds",
        "shelf": "top left",
    }
    assert read([sound | metadata], tmp_path) == read([sound], tmp_path)
    assert not caplog.messages


def test_the_ways_out_that_the_error_names_work(tmp_path):
    row = {"setting": "Five herons stood, and two flew off.", "question": "How many are left?", "answer": 3}
    read = trained("problem")
    with pytest.raises(InputError, match=r"columns: {passage: setting}.*ignore: setting"):
        read([{"question": "1 + 1?", "answer": 2}, row], skip_bad_rows=True)
    assert "flew off.\n\nHow many" in read([row], columns={"passage": "setting"})
    assert "flew off. How many" in read([row], template={"question": "{setting} {question}"})
    assert "flew" not in read([row], ignore="setting")
    chat = {"setting": row["setting"], "messages": [USER], "answer": 3}
    assert f"flew off.\n\n{ASKED}" in read([chat], columns={"passage": "setting"})
    assert "flew" not in decontaminated([row], tmp_path, "--ignore", "setting")
    assert "flew" in decontaminated([row], tmp_path, "--column", "setting", "--column", "question")


def test_a_title_beside_a_document_is_named_once(caplog):
    assert "Birds" not in trained("text")([{"title": "Birds", "text": "Herons wade."}] * 3)
    assert ["'title'" in message for message in caplog.messages] == [True]


def test_a_column_that_a_check_reads_is_not_refused():
    row = {"prompt": ASKED, "wanted": "It is a grey heron."}
    assert prepared(
        {"kind": "check", "data": "rows", "checks": [{"equals": {"column": "wanted"}}]}, rows=[row]
    )


BODY, HOW_MANY = "Five herons stood, and two flew off.", "How many are left?"
WORKING = "Take two away from the five herons."
LISTED = f"{HOW_MANY}\n\nA. two\nB. three"
# Made-up rows with the columns of public sets: the question as it is posed, and the answer.
PUBLIC = {
    "SVAMP": (
        {"ID": "chal-1", "Body": BODY, "Question": HOW_MANY, "Equation": "( 5.0 - 2.0 )", "Answer": 3.0},
        f"{BODY}\n\n{HOW_MANY}",
        "3",
    ),
    "ASDiv": (
        {
            "body": BODY,
            "question": HOW_MANY,
            "solution_type": "Subtraction",
            "answer": "3",
            "formula": "5 - 2 = 3",
        },
        f"{BODY}\n\n{HOW_MANY}",
        "3",
    ),
    "TabMWP": (
        {"question": HOW_MANY, "choices": None, "answer": "3", "table_title": "Birds", "table": "herons | 3"}
        | {"table_for_pd": {"kind of bird seen": ["herons"]}, "solution": WORKING, "unit": None},
        f"Birds\nherons | 3\n\n{HOW_MANY}",
        "3",
    ),
    "SQuAD": (
        {
            "title": "Where do the herons go?",
            "context": BODY,
            "question": HOW_MANY,
            "answers": {"text": ["two"]},
        },
        f"{HOW_MANY}\n\n{BODY}",
        "two",
    ),
    "MATH": ({"problem": HOW_MANY, "level": "Level 1", "solution": WORKING + r" $\boxed{3}$"}, HOW_MANY, "3"),
    "MMLU": (
        {"question": HOW_MANY, "subject": "birds", "choices": ["two", "three"], "answer": 1},
        LISTED,
        "B",
    ),
    "MMLU with numbers": (
        {"question": HOW_MANY, "choices": ["1", "3"], "answer": 1},
        f"{HOW_MANY}\n\nA. 1\nB. 3",
        "B",
    ),
    "MMLU as a table": ({"question": HOW_MANY, "A": "two", "B": "three", "answer": "B"}, LISTED, "B"),
    "RACE": (
        {"article": BODY, "question": HOW_MANY, "options": ["two", "three"], "answer": "B"},
        f"{BODY}\n\n{LISTED}",
        "B",
    ),
    "OpenBookQA": (
        {
            "question_stem": HOW_MANY,
            "choices": {"text": ["two", "three"], "label": ["A", "B"]},
            "answerKey": "B",
        },
        LISTED,
        "B",
    ),
    "PIQA": ({"goal": HOW_MANY, "sol1": "two", "sol2": "three", "label": 1}, LISTED, "B"),
    "SciQ": (
        {"question": HOW_MANY, "distractor1": "two", "correct_answer": "three", "support": BODY},
        f"{BODY}\n\n{HOW_MANY}\n\n- three\n- two",
        "three",
    ),
    "AQuA": (
        {"question": HOW_MANY, "options": ["A)two", "B)three"], "rationale": WORKING, "correct": "B"},
        f"{HOW_MANY}\n\nA)two\nB)three",
        "B",
    ),
    "options in the question": (
        {"question": LISTED, "choices": ["two", "three"], "answer": "B"},
        LISTED,
        "B",
    ),
    "operands": ({"question": "Subtract them.", "a": 3, "b": 2, "answer": 1}, "Subtract them.", "1"),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_layouts_are_posed_whole(name, caplog):
    fields, question, answer = PUBLIC[name]
    problem, _ = as_problem(Row(fields, "rows:1"))
    assert (problem.prompt, problem.answer) == (question, answer)
    assert reward(problem, f"The answer is {answer}") == 1
    assert as_chat(Row(fields, "rows:1"))[0]["content"] == question
    assert question in trained("problem")([fields]) and question in trained("chat")([fields])
    assert not caplog.messages


@pytest.mark.parametrize("name", ["MMLU", "RACE", "OpenBookQA", "PIQA", "SciQ"])
def test_public_choice_layouts_have_their_passage_and_their_right_option(name):
    fields = PUBLIC[name][0]
    (item,) = prepared(
        {"kind": "choice", "data": "rows", "answers": "index" if name == "MMLU" else "auto"}, rows=[fields]
    )
    passage = f"{BODY}\n" if BODY in fields.values() else ""
    assert item.content["options"][item.content["right"]] == [
        f"{passage}Question: {HOW_MANY}\nAnswer:",
        " three",
    ]


def test_boolq_is_a_choice_between_no_and_yes():
    rows = [{"passage": BODY, "question": "did any fly off", "answer": answer} for answer in (True, False)]
    items = prepared({"kind": "choice", "data": "rows"}, rows=rows)
    assert [item.content["options"][item.content["right"]][1] for item in items] == [" yes", " no"]
    assert all(start.startswith(BODY) for start, _ in items[0].content["options"])


def test_copies_of_an_option_are_one_option():
    rows = [{"question": ASKED, "choices": ["wren", "heron", "heron"], "answer": key} for key in "BC"]
    first, second = (item.content for item in prepared({"kind": "choice", "data": "rows"}, rows=rows))
    assert first == second
    assert ([ending for _, ending in first["options"]], first["right"]) == ([" wren", " heron"], 1)


def test_an_answer_key_of_zero_is_the_first_option_and_no_flag():
    assert trained("chat")([PUBLIC["PIQA"][0] | {"label": 0}]).endswith("Assistant: A</s>")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"choices": ["two", "three"], "answer": 2}, "names none of the 2 options"),
        ({"choices": '["1", "3"]', "answer": "1"}, "an option's text or its place"),
    ],
)
def test_an_unclear_answer_key_is_refused(fields, problem):
    with pytest.raises(InputError, match=problem):
        as_chat(Row({"question": HOW_MANY} | fields, "rows:1"))


def test_a_story_that_is_the_reply_stays_out_of_the_prompt():
    text = trained("chat")([{"question": "Tell a tale.", "story": BODY}], columns={"completion": "story"})
    assert text.count(BODY) == 1


WORSE = REPLY | {"content": "A cow."}


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [USER, REPLY], "rejected_response": "A cow."},
        {"messages": [USER, REPLY], "rejected_messages": [USER, WORSE]},
        {"query": ASKED, "response": "A heron.", "rejected_response": "A cow."},
        {
            "chosen": json.dumps({"messages": [USER, REPLY]}),
            "rejected": json.dumps({"messages": [USER, WORSE]}),
        },
        {"prompt": json.dumps({"id": 1, "messages": [USER]}), "chosen": "A heron.", "rejected": "A cow."},
    ],
)
def test_pairs_beside_a_chat_or_in_json_text(fields):
    row = Row(fields, "rows:1")
    assert as_pair(row) == Pair([USER], "A heron.", "A cow.")
    assert as_chat(row) == [USER, REPLY]
    assert [each.desirable for each in as_unpaired(row)] == [True, False]


def test_other_json_is_never_cut_into_a_prompt_and_replies():
    with pytest.raises(InputError, match="found no prompt"):
        as_pair(Row({"chosen": '{"q": "Hi", "a": "Yes"}', "rejected": '{"q": "Hi", "a": "No"}'}, "rows:1"))
    request = json.dumps({"messages": [USER]})
    assert (
        as_chat(Row({"prompt": "Write a request.", "completion": request}, "rows:1"))[1]["content"] == request
    )


def test_a_text_part_may_call_its_text_value():
    def chat(kind):
        return as_chat(
            Row({"messages": [USER | {"content": [{"type": kind, "value": ASKED}]}, REPLY]}, "rows:1")
        )

    assert chat("text") == [USER, REPLY]
    with pytest.raises(InputError, match="a part of type 'image_url'"):
        chat("image_url")


def test_lines_with_an_end_token_divide_a_text_file(tmp_path):
    (tmp_path / "tales.txt").write_text("One.\n\nTwo.\n<|endoftext|>\n\nThree.\r\n<|endoftext|>\r\nFour.")
    rows = [(row.origin, row.fields["text"]) for row in read_rows(tmp_path / "tales.txt")]
    assert rows == [("tales.txt:1", "One.\n\nTwo."), ("tales.txt:6", "Three."), ("tales.txt:8", "Four.")]


def test_a_column_that_one_eval_checks_does_not_stop_the_others(tmp_path):
    checks = {
        column: {"kind": "check", "data": "asks", "checks": [{"contains": {"column": column}}]}
        for column in ("wanted", "expected")
    }
    evals = checks | {"refusal": {"kind": "refusal", "data": "asks"}}
    study = tiny_study(tmp_path, {"evals": evals, "arms": {}, "contrasts": {}})
    row = {"prompt": "Where is Paris?", "wanted": "It is in France.", "expected": "On the river Seine."}
    write_jsonl(tmp_path / "asks.jsonl", [row])
    made = prepare(study)
    assert [made.store.manifest(key).result["items"] for key in made.evals.items.values()] == [1, 1, 1]
    write_jsonl(tmp_path / "asks.jsonl", [row | {"background": "Paris is a town in Texas."}])
    with pytest.raises(AssertionError, match="'background' is not read"):
        prepare(study)
