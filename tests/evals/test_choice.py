import pytest
import torch
from support.models import save_tiny, tiny_model, tiny_renderer
from support.subjects import measured, prepared

from forklab.errors import InputError

CHOICE = {"kind": "choice", "data": "rows"}
COLOURS = ["red", "blue", "green"]
ASKED = [["Question: Sky?\nAnswer:", f" {colour}"] for colour in COLOURS]
FILLED = [["Ann beat Bo, so Ann", " lost."], ["Ann beat Bo, so Bo", " lost."]]
LAYOUTS = {
    "query": ({"query": "Question: Sky?", "choices": COLOURS, "gold": 1}, ASKED),
    "letter": ({"question": "Sky?", "choices": COLOURS, "answer": "b"}, ASKED),
    "text": ({"question": "Sky?", "options": COLOURS, "answer": "blue"}, ASKED),
    "json cell": ({"Question": "Sky?", "Choices": '["red", "blue", "green"]', "Answer": " B "}, ASKED),
    "columns": ({"question": "Sky?", "A": "red", "B": "blue", "C": "green", "D": "", "answer": "B"}, ASKED),
    "arc": ({"question": "Sky?", "choices": {"text": COLOURS, "label": [*"123"]}, "answerKey": "2"}, ASKED),
    "hellaswag": ({"ctx": "It is", "endings": ["a", "b"], "label": "1"}, [["It is", " a"], ["It is", " b"]]),
    "filled": ({"context_options": [o[0] for o in FILLED], "continuation": "lost.", "gold": 1}, FILLED),
    "blank": (
        {"sentence": "Ann beat Bo, so _ lost.", "option1": "Ann", "option2": "Bo", "answer": "2"},
        FILLED,
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_options_and_answer(layout):
    row, options = LAYOUTS[layout]
    (item,) = prepared(CHOICE, rows=[row])
    assert (item.content["options"], item.content["right"]) == (options, 1)


def rights(written, choices=COLOURS, **settings):
    rows = [{"question": f"Q{n}", "choices": choices, "answer": a} for n, a in enumerate(written)]
    return [item.content["right"] for item in prepared(CHOICE | settings, rows=rows)]


def test_numbers_are_read_one_way_for_the_whole_file():
    assert rights([1, 2, 0]) == [1, 2, 0]
    assert rights([1, 2, 3]) == [0, 1, 2]
    assert rights([1, 2, 7], choices=[2, 7, 1]) == [2, 0, 1]
    assert rights([1, 2], answers="number") == [0, 1]
    assert rights(["1.00", "2E+00"], answers="number") == [0, 1]
    with pytest.raises(InputError, match="one of: index, number"):
        rights([1, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": "F"}, "the answer 'F' is not an option's letter"),
        ({"choices": ["red"]}, "two or more options"),
        ({"choices": ["red", " "]}, "none empty"),
        ({"choices": "red, blue"}, "not valid JSON"),
        ({"question": ""}, "is empty"),
    ],
)
def test_a_bad_row_is_named(change, message):
    good = LAYOUTS["letter"][0]
    with pytest.raises(InputError, match=f"rows.jsonl:2.*{message}"):
        prepared(CHOICE, rows=[good, good | change])


def test_scores_are_those_of_plain_forward_passes_and_an_item_too_long_has_none(tmp_path):
    rows = [LAYOUTS["query"][0], LAYOUTS["filled"][0], LAYOUTS["query"][0] | {"query": "? " * 300}]
    result = measured(CHOICE, save_tiny(tmp_path), rows=rows)
    model, encode = tiny_model(), tiny_renderer().tokenizer.encode
    for item, options in (("1", ASKED), ("2", FILLED)):
        totals = []
        for start, ending in options:
            tokens = torch.tensor(encode(start + ending))
            logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
            totals.append(logprobs[len(encode(start)) - 1 :].sum().detach())
        expected = torch.stack(totals).softmax(0)
        assert result.values["p_correct"][item] == pytest.approx(float(expected[1]), rel=1e-3)
        assert result.values["acc"][item] == float(expected.argmax() == 1)
    assert result.values["acc"]["3"] is None
    assert result.baselines["acc"] == pytest.approx((1 / 3 + 1 / 2 + 1 / 3) / 3)
