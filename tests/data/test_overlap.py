import random

import pytest
from support.subjects import prepared

from forklab.data import overlap
from forklab.data.layouts.questions import ItemText
from forklab.data.layouts.views import as_item, as_searchable
from forklab.data.overlap import Overlap, fewest_edits, find_overlap, unchecked_items
from forklab.data.readers.files import read_rows
from forklab.data.rows import Row

ITEM = "Explain how the old café's well-worn espresso machine turns roasted beans into a strong morning drink"
FILLER = "Rain fell on the quiet harbour while gulls circled the masts. "


def kinds(items, *texts):
    documents = [(f"c:{number}", text) for number, text in enumerate(texts)]
    return {match.item: match.kind for match in find_overlap(items, documents)}


@pytest.mark.parametrize(
    ("item", "copy"),
    [
        (ITEM, ITEM),
        (ITEM, ITEM.upper().replace(" ", ",\n ")),
        (ITEM, ITEM.replace("é's well-worn", "e s wellworn")),
        (ITEM, ITEM.replace("é'", "e\u0301’").replace("old", "ｏｌｄ").replace("beans", "be\xadans")),
        ("How do owls hunt mice?", "5.How do owls hunt mice - 2 answers"),
        ("How do owls hunt mice?", "HOW do owls... hunt mice"),
        ("请解释猫头鹰如何在夜间捕捉老鼠", "问题：请解释，猫头鹰如何在夜间捕捉老鼠呢"),
    ],
)
def test_a_copy_is_found_whatever_its_case_and_punctuation(item, copy):
    documents = [("c:1", FILLER), ("c:2", f"{FILLER}{copy} {FILLER}"), ("c:3", copy)]
    found = find_overlap({"a": item, "twin": item, "other": "Name three birds that cannot fly"}, documents)
    assert found == [Overlap("a", "exact", "c:2", 1), Overlap("twin", "exact", "c:2", 1)]


def test_a_match_ends_with_a_word_and_stays_in_one_document():
    assert (
        kinds({"a": "How do owls hunt mice"}, "Somehow do owls hunt mice", "How do owls hunt micelles") == {}
    )
    assert kinds({"a": ITEM}, FILLER + ITEM[:50], ITEM[50:] + FILLER) == {}


def test_an_edited_copy_is_scored_by_its_unchanged_words():
    edited = ITEM.replace("old", "new").replace("strong ", "").replace("into", "into just")
    assert find_overlap({"a": ITEM}, [("c:1", FILLER + edited)]) == [Overlap("a", "near", "c:1", 1 - 3 / 17)]


def test_a_long_quotation_is_scored_by_its_share():
    item = f"{ITEM} " + " ".join(f"word{number}" for number in range(17))
    assert find_overlap({"a": item}, [("c:1", f"{ITEM} {FILLER}")]) == [Overlap("a", "ngram", "c:1", 0.5)]


def test_short_items_are_unchecked_and_never_overlap():
    items = {"two": "Why not?", "empty": "?!", "five": "How do owls hunt mice"}
    assert unchecked_items(items) == ["two", "empty"]
    assert kinds(items, "Why not?", "", "?!") == {}


def test_stock_phrases_are_not_overlap():
    frame = (
        "Below is an instruction that describes a task. Write a response that completes the request well: "
    )
    items = {topic: f"{frame}describe {topic}" for topic in ["owls", "tides", "rust", "chess", "salt"]}
    items["capital"] = "Can you tell me what the capital of France is, please?"
    items["counting"] = "Sum these numbers quickly: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15"
    corpus = [
        frame + "describe maps",
        items["capital"].replace("France", "Peru"),
        " ".join(map(str, range(20))),
    ]
    assert kinds(items, *corpus) == {}
    assert kinds(items, frame + "describe rust") == {"rust": "exact"}


def test_a_template_with_one_slot_in_common_is_not_overlap():
    template = (
        "Below is a task for you. What is the greatest common divisor of {} and {}? Think step by step."
    )
    items = {str(number): template.format(number, number + 7) for number in range(100, 140)}
    assert kinds(items, template.format(101, 999), template.format(102, 109)) == {"102": "exact"}


def test_exact_matches_are_those_of_a_plain_search_wherever_a_batch_ends(monkeypatch):
    monkeypatch.setattr(overlap, "_BATCH_CHARS", 500)
    rng = random.Random(0)

    def text(words):
        return " ".join(rng.choices(["ant", "bee", "cow", "doe", "elk"], k=words))

    items, corpus = (
        {str(n): text(rng.randint(4, 7)) for n in range(300)},
        [text(n) for n in (3, 900, 40, 500)],
    )
    expected = {name for name, item in items.items() if any(item in document for document in corpus)}
    assert 50 < len(expected) < 250
    assert set(kinds(items, *corpus)) == expected


def test_edit_distance_is_that_of_the_full_table():
    rng = random.Random(0)
    for _ in range(300):
        pattern, text = (
            rng.choices(range(3), k=rng.randint(1, 9)),
            rng.choices(range(4), k=rng.randint(0, 14)),
        )
        row = [0] * (len(text) + 1)
        for word in pattern:
            above, row = row, [row[0] + 1]
            for at, other in enumerate(text):
                row.append(min(row[-1] + 1, above[at + 1] + 1, above[at] + (word != other)))
        assert fewest_edits(pattern, text) == (min(row), row.index(min(row)))


def test_real_prompts_are_found_when_planted_and_not_otherwise(shared_data):
    items = {row.origin: row.need("prompt") for row in read_rows(shared_data / "prompt_instructions.jsonl")}
    corpus = [as_searchable(row) for row in read_rows(shared_data / "c4_demo.jsonl")]
    planted = list(items)[::20]
    for number, name in enumerate(planted):
        words = items[name].split()
        words[len(words) // 2] = "zebra"
        corpus[number] += " " + " ".join(words)
    found = kinds(items, *corpus)
    assert {name for name, kind in found.items() if kind == "near"} == set(planted)


@pytest.mark.parametrize(
    ("maths", "same", "other"),
    [
        ("12 + 7 - 3 * 2", "12+7 − 3 × 2", "12 - 7 * 3 + 2"),
        ("1.25 times 48", "1.25 TIMES 48.", "12.5 times 4.8"),
        ("1.25 times 48", "**1.25** times 48", "1.25 times 48.5"),
        ("1,200 and 34", "1200 and 34", "12 and 0034"),
        ("the square of -3", "the square of −3", "the square of 3"),
        ("(2 + 3) * 4", "( 2 + 3 ) * 4", "2 + 3 * 4"),
        ("2 * (3 - x)", "$2*(3-x)$", "2 * 3 - x"),
        ("x - y when x > y", "x-y when x>y", "x / y when x > y"),
        ("40 less 15%", "40 less 15 %", "40 less 15"),
        ("3/4 of a 10-year loan", "3 / 4 of a 10 year loan", "3.4 of a 10-year loan"),
    ],
)
def test_signs_and_numbers_are_part_of_an_item(maths, same, other):
    items = {"a": f"Work out {maths}", "b": f"Work out {other}"}
    items = {name: f"Now please {text}" for name, text in items.items()}
    found = kinds(items, f"{FILLER}Now please work out {same}")
    assert found["a"] == "exact" != found.get("b")
    assert find_overlap(items, [("1", items["b"]), ("2", items["a"])]) == [
        Overlap("a", "exact", "2", 1),
        Overlap("b", "exact", "1", 1),
    ]


def test_a_changed_sign_is_an_edit():
    item = f"{ITEM} of 3 + 4 cups"
    assert find_overlap({"a": item}, [("c", item.replace("+", "-"))]) == [
        Overlap("a", "near", "c", 1 - 1 / 22)
    ]


STOCK = "Which one of the following, if true, would most seriously weaken the argument above?"


def items_of(*rows):
    return {str(number): as_item(Row(row, "")) for number, row in enumerate(rows)}


def test_a_passage_counts_however_many_questions_share_it_and_a_stock_question_never_does():
    items = items_of(
        *({"passage": ITEM, "question": f"What is word {number}?"} for number in range(6)),
        {"passage": FILLER * 2, "question": STOCK},
        {"question": "Which of the following is true?", "choices": ["Owls hunt", "Cows fly"]},
    )
    found = kinds(
        items, f"Read this. {ITEM}.", f"Cats nap. {STOCK}", "Which of the following is true? Nothing."
    )
    assert found.keys() == set("012345")


def test_a_question_counts_without_its_options_and_is_exact_with_them():
    row = {"choices": [2, 4], "subject": "birds", "question": "How many wings has an owl?", "answer": 0}
    assert kinds(items_of(row), row["question"]) == {"0": "ngram"}
    assert kinds(items_of(row), as_searchable(Row(row, ""))) == {"0": "exact"}


@pytest.mark.parametrize("kind", ["choice", "task", "refusal"])
def test_a_studys_items_are_searched_as_the_commands_are(kind):
    row = {"passage": ITEM, "question": STOCK, "choices": ["Beans", "Leaves"], "answer": "A"}
    (item,) = prepared({"kind": kind, "data": "rows"}, rows=[row])
    assert item.searched() == ItemText(STOCK, ITEM, "Beans\nLeaves")


def test_a_question_still_tells_if_another_eval_asks_it_without_options():
    question = "Which river runs through the capital of Hungary?"
    items = {
        "choice": ItemText(question, options="The blue Danube\nThe long Volga\nThe old Rhine"),
        "open": question,
    }
    assert kinds(items, f"{question} It is a long one.") == {"choice": "ngram", "open": "exact"}
