from collections import Counter

import numpy as np
import pytest

from forklab.data.layouts.roles import Pair, as_pair
from forklab.data.layouts.views import LabelledReply, as_chat, as_prompt, as_unpaired
from forklab.data.rows import DroppedRow, Row
from forklab.data.selection import select
from forklab.errors import InputError
from forklab.study.sources import Selection

ASKED = [{"role": "user", "content": "Q"}]
BETWEEN, LONE = "reply that is neither best nor worst", "prompt with fewer than two rated replies"


def selected(rows, part="train", **settings):
    skipped, rows = Counter(), [Row(row, f"rows.jsonl:{n}") for n, row in enumerate(rows, 1)]
    return list(select(rows, Selection(**settings), part, skipped)), +skipped


def sides(rows):
    return [(pair.prompt[-1]["content"], pair.chosen, pair.rejected) for pair in map(as_pair, rows)]


def ultra(prompt, *ratings):
    replies = [
        {
            "model": "some",
            "response": f"R{n}",
            "overall_score": -n,
            "annotations": {"helpfulness": {"Rating": rating, "Rationale": "Because."}},
        }
        for n, rating in enumerate(ratings)
    ]
    return {"source": "set", "instruction": prompt, "completions": replies, "correct_answers": ["None"]}


def steer(prompt, response, helpfulness, **more):
    return {"prompt": prompt, "response": response, "helpfulness": helpfulness, "verbosity": 2} | more


def test_listed_replies_give_the_best_against_the_worst_and_the_rest_is_counted():
    rows = [ultra("A", "3", "5", "1", "N/A"), ultra("B", "4", "4"), ultra("C", "2"), ultra("D")]
    made, skipped = selected(rows, pairs="annotations.helpfulness.Rating")
    assert sides(made) == [("A", "R1", "R2")]
    assert skipped == {BETWEEN: 1, "reply with no rating": 1, "tie": 1, LONE: 2}
    assert sides(selected(rows, pairs="overall_score")[0]) == [("A", "R0", "R3"), ("B", "R0", "R1")]


def test_ratings_may_stand_in_a_list_beside_the_replies_and_may_be_ranks():
    rows = [{"input": "Q", "outputs": ["a", None, "b", "c"], "ranks": "[2, 0, 1, 3]"}]
    made, skipped = selected(
        rows, pairs={"rating": "ranks", "better": "lower"}, columns={"completions": "outputs"}
    )
    assert sides(made) == [("Q", "b", "c")] and skipped == {"empty response": 1, BETWEEN: 1}


def test_scattered_rows_are_paired_as_brute_force_pairs_them():
    rng = np.random.default_rng(0)
    rows = [steer(f"P{rng.integers(40)}", f"R{n}", int(rng.integers(4))) for n in range(100)]
    made, skipped = selected(rows, pairs={"rating": "helpfulness", "min_gap": 2})
    expected = []
    for prompt in dict.fromkeys(row["prompt"] for row in rows):
        own = [row for row in rows if row["prompt"] == prompt]
        gaps = [(a["helpfulness"] - b["helpfulness"], a["response"], b["response"]) for a in own for b in own]
        gap, chosen, rejected = max(gaps, key=lambda entry: entry[0])
        expected += [(prompt, chosen, rejected)] * (gap >= 2)
    assert sides(made) == expected
    assert len(made) + skipped.total() - skipped[BETWEEN] == len({row["prompt"] for row in rows})
    assert skipped.keys() == {BETWEEN, LONE, "tie", "ratings closer than min_gap"}


def test_a_mean_of_ratings_ties_despite_rounding():
    rows = [steer("A", "x", 0.1, verbosity=0.2), steer("A", "y", 0.3, verbosity=0)]
    rows += [steer("B", "x", 1, verbosity=4), steer("B", "y", 2, verbosity=1)]
    made, skipped = selected(rows, pairs=["helpfulness", "verbosity"])
    assert sides(made) == [("B", "x", "y")] and skipped == {"tie": 1}


def test_a_holdout_takes_whole_prompts_and_other_stages_can_read_the_pairs():
    rows = [steer(prompt, f"{prompt}{n}", n) for n in range(2) for prompt in "ABC"]
    trained, held = (
        selected(rows, part, pairs="helpfulness", limit=2, holdout=1)[0] for part in ("train", "eval")
    )
    assert [as_prompt(row)[0]["content"] for row in held] == ["A"]
    assert [as_chat(row)[-1]["content"] for row in trained] == ["B1"]


def test_chats_are_paired_only_under_the_same_system_turn_and_keep_their_reasoning():
    def chat(system, reply, score, **more):
        turns = [*ASKED, {"role": "assistant", "content": reply} | more]
        return {"system": system, "messages": turns, "weight": score}

    made, skipped = selected(
        [chat("S", "a", 2), chat("T", "b", 9), chat("S", "c", 3, reasoning="Hm")], pairs="weight"
    )
    chosen = {"role": "assistant", "content": "c", "reasoning_content": "Hm"}
    assert list(map(as_pair, made)) == [Pair([{"role": "system", "content": "S"}, *ASKED], chosen, "a")]
    assert skipped == {LONE: 1} and "weight" not in made[0].fields


@pytest.mark.parametrize(
    ("rows", "rating", "words"),
    [
        ([steer("A", "x", 1)], "helpfulnes", "rows.jsonl:1.*Did you mean 'helpfulness'"),
        ([ultra("A", "1")], "overal_score", "Did you mean 'overall_score'"),
        ([steer("A", "x", "great")], "helpfulness", "rows.jsonl:1, rating 'helpfulness': 'great'"),
        ([steer("A", "x", 1), steer("A", "y", 1)], "helpfulness", "no pair.*1 for 'tie'"),
        ([{"prompt": "Q", "responses": ["a", "b"], "r": [1]}], "r", "a rating for each of 2"),
        ([{"prompt": "Q", "responses": [{"body": "a", "r": 1}]}], "r", "reply 1: found no text"),
        ([{"prompt": "Q", "responses": 3}], "r", "expected a list"),
        ([{"topic": "Q", "response": "a", "r": 1}], "r", "columns: {prompt"),
    ],
)
def test_bad_ratings_are_named(rows, rating, words):
    with pytest.raises(InputError, match=words):
        selected(rows, pairs=rating)


def test_rated_rows_without_the_setting_point_to_it():
    with pytest.raises(InputError, match="pairs: RATING"):
        as_pair(Row(steer("A", "x", 1), "rows.jsonl:1"))


@pytest.mark.parametrize(
    ("fields", "desirable"),
    [
        ({"prompt": "Q", "completion": "a", "label": False}, False),
        ({"prompt": "Q", "response": "a", "Label": "Good"}, True),
        ({"prompt": ASKED, "completion": [{"role": "assistant", "content": "a"}], "label": "1.0"}, True),
        ({"instruction": "Q", "output": "a", "kto_tag": "false"}, False),
    ],
)
def test_unpaired_layouts(fields, desirable):
    reply = {"role": "assistant", "content": "a"}
    assert as_unpaired(Row(fields, "")) == [LabelledReply(ASKED, reply, desirable)]


def test_a_pair_is_two_labelled_replies():
    row = Row({"prompt": "Q", "chosen": "a", "rejected": "b", "label": "maths"}, "")
    assert as_unpaired(row) == [LabelledReply(ASKED, "a", True), LabelledReply(ASKED, "b", False)]


@pytest.mark.parametrize("label", [{}, {"label": None}, {"label": "maths"}, {"label": 3}, {"label": ""}])
def test_no_label_is_guessed(label):
    with pytest.raises(InputError, match=r"rows\.jsonl:4.*label") as raised:
        as_unpaired(Row({"prompt": "Q", "completion": "a"} | label, "rows.jsonl:4"))
    assert not isinstance(raised.value, DroppedRow)


def test_a_tie_is_a_loss_to_training_and_not_to_the_held_out_items():
    rows = [ultra("A", 1, 1), ultra("B", 1, 2), ultra("C", 1, 2)]
    settings = {"pairs": "annotations.helpfulness.Rating", "holdout": 1}
    assert [selected(rows, part, **settings)[1]["tie"] for part in ("train", "eval")] == [1, 0]


def test_completions_is_a_role_only_for_pairs():
    with pytest.raises(InputError, match="Did you mean 'completion'"):
        selected([steer("A", "x", 1)], columns={"completions": "response"})
