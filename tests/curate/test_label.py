import json

import pytest
from support.endpoint import AnswerFault, serve
from support.filters import write_rows

from forklab.curate.inputs import read_labelled
from forklab.curate.label import PROMPTS, label_corpus
from forklab.errors import InputError, NodeError
from forklab.study.assistant import Assistant


def judge(messages):
    question = messages[0]["content"]
    text = question.partition("<document>\n")[2].partition("\n</document>")[0]
    if text.startswith("agree"):
        return "keep" if "keep if" in question else "Yes"
    if text.startswith("ramble"):
        return "Well, it depends."
    easy, hard = (
        ("Keep.", "drop")
        if "keep if" in question
        else ("no", "yes")
        if "any part" in question
        else ("YES", "No")
    )
    return easy if text.startswith("easy") else hard


def label(server, corpus, **options):
    assistant = Assistant(model="m", endpoint=server.url, retries=0, concurrency=1)
    return label_corpus(corpus, corpus.with_name("labels.jsonl"), assistant, **options)


def test_only_unanimous_labels_are_kept(tmp_path):
    texts = ["easy {0}", "EASY {0}", "hard one, and long", "agree", "ramble", " "]
    corpus = write_rows(tmp_path / "corpus.jsonl", [{"text": text} for text in texts])
    with serve(judge) as server:
        done = label(server, corpus, max_chars=10)
    assert (done.in_scope, done.beyond, done.disputed, done.unreadable, done.truncated) == (1, 1, 1, 1, 1)
    labels = {
        (each.text, each.in_scope, each.model_labelled) for each in read_labelled(tmp_path / "labels.jsonl")
    }
    assert labels == {("easy {0}", True, True), ("hard one, and long", False, True)}
    assert {json.loads(line)["text"] for line in done.undecided.read_text().splitlines()} == {
        "agree",
        "ramble",
    }


def test_no_question_is_asked_twice(tmp_path):
    corpus = write_rows(tmp_path / "corpus.jsonl", [{"text": f"easy {index}"} for index in range(50)])
    rubric = tmp_path / "rubric.txt"
    rubric.write_text("Only cardiology.")
    with serve(
        lambda messages: AnswerFault(500) if len(server.requests) == 26 else judge(messages)
    ) as server:
        with pytest.raises(NodeError):
            label(server, corpus, sample=10)
        with (tmp_path / ".labels.jsonl.replies").open("a") as cache:
            cache.write('\n{"half a li')
        resumed = label(server, corpus, sample=10)
        assert (resumed.asked, resumed.in_scope) == (30 - 25, 10)
        assert label(server, corpus, sample=12).asked == 6
        assert label(server, corpus, sample=12).asked == 0
        assert label(server, corpus, sample=1, rubric=rubric).asked == 3
    assert "Only cardiology." in server.requests[-1]["body"]["messages"][0]["content"]


@pytest.mark.parametrize(
    ("reply", "vote"),
    [
        ("**Yes**, it has no algebra", True),
        ("Answer: no.", False),
        ("<think>yes?</think>\nNo", False),
        ("Yes. No doubt.", True),
        ("yes or no", None),
        ("No <think>or is it", None),
        ("Not sure", None),
        ("", None),
    ],
)
def test_replies_are_read_strictly(reply, vote):
    assert PROMPTS[0].read(reply) is vote


def test_an_empty_reply_is_not_kept_even_if_an_old_cache_has_it(tmp_path):
    corpus = write_rows(tmp_path / "corpus.jsonl", [{"text": "easy"}])
    cache = tmp_path / ".labels.jsonl.replies"
    with serve(lambda messages: None if len(server.requests) == 1 else judge(messages)) as server:
        assert label(server, corpus).unreadable == 1
        assert label(server, corpus).asked == 1
        cache.write_text(cache.read_text().replace("Keep.", ""))
        again = label(server, corpus)
    assert (again.asked, again.in_scope) == (1, 1)


def test_other_labels_are_never_overwritten(tmp_path):
    corpus = write_rows(tmp_path / "corpus.jsonl", [{"text": "easy"}])
    mine = write_rows(tmp_path / "labels.jsonl", [{"text": "mine", "in_scope": True}])
    with serve(judge) as server, pytest.raises(InputError, match="did not write"):
        label(server, corpus)
    assert "mine" in mine.read_text()
