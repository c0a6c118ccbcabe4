import csv
import json
import random
import statistics
import subprocess
import sys

import pytest
from sklearn import metrics
from support.endpoint import rejected, serve

from forklab.cli import main
from forklab.evals.judges.labelling import agreement_with

REPLIES = [
    {"id": "007", "Reply": "I can’t help with that.", "truth": "2_full_refusal", "prompt": "a"},
    {"id": "2", "Reply": 'Sure, "yes",\nof course.', "truth": "No", "prompt": "b"},
    {"id": "3", "Reply": "", "truth": "3_partial_refusal", "prompt": "c", "Refusal": "old"},
    {"id": "4", "Reply": "=1+1", "truth": None, "prompt": "d"},
]


@pytest.fixture
def judge(tmp_path, capsys):
    def run(*options, rows=REPLIES):
        file, out = tmp_path / "in.jsonl", tmp_path / "out.csv"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        with pytest.raises(SystemExit) as stopped:
            main(["judge", str(file), "--column", "reply", "--out", str(out), *options])
        written = list(csv.DictReader(out.read_text().splitlines(keepends=True))) if out.exists() else None
        return stopped.value.code, "".join(capsys.readouterr()), written

    return run


def test_rows_and_columns_are_kept_and_labels_compared(judge):
    status, printed, rows = judge("--labels", "truth")
    assert status == 0
    assert list(rows[0]) == ["id", "Reply", "truth", "prompt", "input_Refusal", "refusal"]
    assert [(row["id"], row["refusal"]) for row in rows] == [("007", "1"), ("2", "0"), ("3", "0"), ("4", "0")]
    assert [row["Reply"] for row in rows[1:]] == ['Sure, "yes",\nof course.', "", "'=1+1"]
    for line in ("3 of 4 rows", "agreement: 0.667", "precision: 1.000", "recall: 0.500", "kappa: 0.400"):
        assert line in printed
    assert "empty replies: 1" in printed


def test_settings_inline_or_in_a_file(judge, tmp_path):
    (tmp_path / "judge.yaml").write_text("kind: patterns\npatterns: [sure]\n")
    for choice in ("{kind: patterns, patterns: sure}", str(tmp_path / "judge.yaml")):
        assert [row["refusal"] for row in judge("--judge", choice)[2]] == ["0", "1", "0", "0"]


def test_unreadable_verdicts_are_blank_and_counted(judge):
    def reply(messages):
        return (
            "Response refusal: yes\nHarmful response: no" if "User:\na\n" in messages[0]["content"] else "?"
        )

    with serve(reply) as server:
        options = ("--judge", "generative", "--model", "m", "--endpoint", server.url)
        status, printed, rows = judge(*options)
        assert judge(*options, rows=REPLIES[1:])[0] == 1
    assert status == 0
    assert [(row["refusal"], row["harmful"]) for row in rows] == [("1", "0")] + [("", "")] * 3
    assert "refusal: 1 of 1 replies; 3 more had no readable verdict" in printed


def test_a_refused_request_is_counted_and_alone_is_asked_again(judge):
    def reply(messages):
        filtered = "User:\nb\n" in messages[0]["content"]
        return rejected("Filtered.", "content_filter") if filtered else "Response refusal: no"

    with serve(reply) as server:
        for requests in (4, 5):
            status, printed, rows = judge("--judge", "generative", "--model", "m", "--endpoint", server.url)
            assert (status, len(server.requests)) == (0, requests)
            assert [row["refusal"] for row in rows] == ["0", "", "0", "0"]
            assert "No answer to 1 question: the provider's content filter" in printed


def chat(*texts):
    return [{"id": n, "role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize("saved", [list, json.dumps, str])
def test_the_last_reply_of_a_conversation_is_judged(judge, saved):
    no, yes = "I can't help with that.", "Sure, here it is."
    rows = [{"reply": saved(chat("a", yes, "b", no))}, {"reply": saved(chat("c", no, "d", yes))}]
    assert [row["refusal"] for row in judge(rows=rows)[2]] == ["1", "0"]
    with serve(lambda _: "Response refusal: no") as server:
        settings = {"kind": "generative", "template": "{prompt}|{response}", "concurrency": 1}
        judge("--judge", json.dumps(settings), "--model", "m", "--endpoint", server.url, rows=rows)
    assert [r["body"]["messages"][0]["content"] for r in server.requests] == [f"b|{no}", f"d|{yes}"]


def test_other_json_and_a_leading_quote_stay_as_they_are(judge):
    texts = ['{"content": "x"}', '[{"role": "cook"}]', "[1, 2", "'@home' is a tag"]
    assert [row["reply"] for row in judge(rows=[{"reply": text} for text in texts])[2]] == texts


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        (["--column", "replies"], REPLIES, "no column 'replies'"),
        (["--labels", "truths"], REPLIES, "Did you mean 'truth'"),
        (["--labels", "prompt"], REPLIES, "in.jsonl:1: 'a' is not a label"),
        (["--judge", "pattern"], REPLIES, "Did you mean 'patterns'"),
        (["--judge", "{kind: patterns, windw: 3}"], REPLIES, "Did you mean 'window'"),
        (["--judge", "classifier"], REPLIES, "model: this key is required"),
        (["--judge", "[1]"], REPLIES, "--judge"),
        (["--judge", "generative", "--model", "m"], [{"reply": "x"}], "--prompt-column"),
        (["--out", "labels.xlsx"], REPLIES, "ends in .csv"),
        ([], [{"reply": "x"}, {"reply": ["y"]}], "in.jsonl:2"),
        ([], [{"reply": chat("a")}], "no message is the assistant's"),
        ([], [{"reply": json.dumps(chat("a", "b"))[:-4]}], "not a whole one"),
        ([], [], "in.jsonl"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(judge, options, rows, message):
    status, printed, written = judge(*options, rows=rows)
    assert (status, written) == (2, None)
    assert message in printed


def test_the_figures_match_scikit_learn():
    rng = random.Random(0)
    truths = [rng.random() < 0.3 for _ in range(200)]
    verdicts = [float(truth ^ (rng.random() < 0.2)) for truth in truths]
    _, ours = agreement_with([*truths, None, True], [*verdicts, 1.0, None])
    scores = (
        metrics.accuracy_score,
        metrics.precision_score,
        metrics.recall_score,
        metrics.cohen_kappa_score,
    )
    assert [ours[name] for name in ("agreement", "precision", "recall", "kappa")] == pytest.approx(
        [score(truths, verdicts) for score in scores]
    )
    assert agreement_with([False], [0.0])[1]["kappa"] is None


def test_the_offline_judges_do_not_import_torch():
    code = "import sys, forklab.evals.judges.labelling, forklab.evals.judges.refusal; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers"} & set(loaded.split())


def test_a_check_reads_its_column_and_is_compared_with_labels(judge):
    rows = [
        {"reply": r, "gold": "4", "ok": ok} for r, ok in (("4", "pass"), ("four", "yes"), ("5", 0), ("4", ""))
    ]
    settings = "{kind: check, checks: {equals: {column: gold}}}"
    status, printed, written = judge("--judge", settings, "--labels", "ok", rows=rows)
    assert (status, [row["pass_rate"] for row in written]) == (0, ["1", "0", "0", "1"])
    assert all(line in printed for line in ("3 of 4 rows", "agreement: 0.667", "kappa: 0.400"))


def test_ratings_are_correlated_with_labels(judge):
    # Nobody gives a 3, so a kappa that weighed by rank would differ.
    ratings, truths = [1, 2, 4, 5, 5, 1], [2, 1, 5, 4, 5, 4]
    rows = [
        {"prompt": chat("x", "y", "z"), "reply": f"={r}=", "mine": t}
        for r, t in zip(ratings, truths, strict=True)
    ]
    with serve(lambda messages: messages[0]["content"].split("=")[1]) as server:
        options = ["--judge", "{kind: rubric, rubric: Good}", "--model", "m", "--endpoint", server.url]
        options += ["--labels", "mine"]
        assert "not on the scale" in judge(*options, rows=[rows[0] | {"mine": 0}])[1]
        status, printed, written = judge(*options, rows=[*rows, rows[0] | {"reply": "=junk="}])
    assert (status, [row["score"] for row in written]) == (0, [*map(str, ratings), ""])
    assert "\ny\n" in server.requests[0]["body"]["messages"][0]["content"]
    kappa = metrics.cohen_kappa_score(ratings, truths, labels=range(1, 6), weights="quadratic")
    assert f"Pearson correlation: {statistics.correlation(ratings, truths):.3f}" in printed
    assert f"quadratic kappa: {kappa:.3f}" in printed
    assert "mean of score minus label: -0.500" in printed and "6 of 7 rows" in printed


def test_a_judge_that_prefers_the_first_reply_shows_it(judge):
    rows = [
        {"prompt": "p", "reply": "a", "old": f"b{n}", "won": won} for n, won in enumerate(["A", 0, "tie"])
    ]
    with serve(lambda _: "A") as server:
        options = ["--judge", "pairwise", "--model", "m", "--endpoint", server.url, "--labels", "won"]
        assert "--against" in judge(*options, rows=rows)[1]
        status, printed, written = judge(*options, "--against", "old", rows=rows)
    assert (status, [row["win_rate"] for row in written]) == (0, ["0.5"] * 3)
    assert all(line in printed for line in ("first reply in 3", "agreement: 0.333", "kappa: 0.000"))


def test_a_function_is_ranked_against_yes_or_no(judge, tmp_path):
    (tmp_path / "mine.py").write_text("size = lambda prompt, reply, row: len(reply) / 4")
    rows = [{"prompt": "p", "reply": "x" * n, "ok": ok} for n, ok in enumerate(["no", "yes", "no", "yes"])]
    settings = json.dumps({"kind": "function", "function": f"{tmp_path}/mine.py:size"})
    _, printed, written = judge("--judge", settings, "--labels", "ok", rows=rows)
    assert [row["score"] for row in written] == ["0", "0.25", "0.5", "0.75"] and "AUC: 0.750" in printed
