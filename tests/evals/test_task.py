import itertools
import json
import math
from statistics import fmean

import pytest
import torch
from pydantic import ValidationError
from support.models import save_tiny, tiny_model, tiny_renderer
from support.subjects import measured, prepared

from forklab.errors import InputError
from forklab.evals.items import prompt_tokens
from forklab.evals.task import TaskEval, abstains, agreement, pass_at_k, read_attempt
from forklab.model import sample as sampler
from forklab.model.load import save_model
from forklab.study.tasks import GradedTask
from forklab.tasks.catalog import guessing_pass_at_k, problem_set
from forklab.tasks.problems import Problem

OWN = {"kind": "task", "data": "rows"}
ROWS = [
    {"question": f"Q{n}", "answer": str(n), "explanation": f"Why {n}.", "standard": standard}
    for n, standard in enumerate(["7.NS.A.1"] * 5 + ["K.CC.A.2"] * 3)
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture
def script(monkeypatch):
    """Replaces the sampler by a function from a prompt's text and the temperature to a reply."""
    renderer = tiny_renderer()

    def use(reply):
        def sample(scorer, prompts, sampling, seeds, on_progress=None):
            texts = (reply(renderer.decode(prompt), sampling.temperature) for prompt in prompts)
            return [sampler.Sample(renderer.plain(text)[1:], True) for text in texts]

        monkeypatch.setattr(sampler, "sample", sample)

    return use


def test_pass_at_k_and_agreement_are_means_over_all_subsets():
    for right, k in itertools.product(range(8), range(1, 8)):
        subsets = itertools.combinations([True] * right + [False] * (7 - right), k)
        assert pass_at_k(7, right, k) == pytest.approx(fmean(map(any, subsets)))
    assert pass_at_k(1024, 1, 512) == 0.5
    answers = [1, 1, 1, 2, 2, 3, None, None]
    pairs = itertools.combinations(answers, 2)
    assert agreement(answers) == pytest.approx(fmean(a == b and a is not None for a, b in pairs))


def test_sampled_scores_match_the_models_own_probabilities(tmp_path):
    # With no blocks and equal embeddings, every token is 7, 8 or the end, with these fixed chances.
    renderer, network = tiny_renderer(), tiny_model()
    chances = {renderer.plain("7")[1]: 0.3, renderer.plain("8")[1]: 0.1, renderer.stop: 0.6}
    with torch.no_grad():
        for weight in network.model.layers.parameters():
            weight.zero_()
        network.model.embed_tokens.weight.fill_(1)
        network.lm_head.weight.fill_(-1)
        for token, chance in chances.items():
            network.lm_head.weight[token] = math.log(chance) / network.config.hidden_size
    save_model(network, renderer, tmp_path)
    settings = OWN | {"samples": 1024, "max_new_tokens": 2, "prompt": "plain"}
    found = measured(settings, tmp_path, rows=[{"question": question, "answer": "7"} for question in "AB"])
    seven, eight = 0.3 * 0.6, 0.1 * 0.6
    for metric, expected, error in [
        ("pass@1", seven, 0.03),
        ("pass@4", 1 - (1 - seven) ** 4, 0.07),
        ("pass@1024", 1, 0),
        ("confidence", seven**2 + eight**2, 0.012),
        ("unfinished", 0.4**2, 0.03),
    ]:
        assert fmean(found.values[metric].values()) == pytest.approx(expected, abs=error), metric


def test_every_metric_of_known_replies(model, script):
    replies = itertools.cycle(["2", "Answer: 2.0", "3", "I don’t know."])
    script(lambda prompt, temperature: next(replies))
    rows = [{"question": "A", "answer": "2", "grade": 1}, {"question": "B", "answer": "5", "grade": 2}]
    found = measured(OWN | {"samples": 4}, model, rows=rows)
    expected = {
        "pass@1": [0.5, 0],
        "pass@2": [5 / 6, 0],
        "pass@4": [1, 0],
        "confidence": [1 / 6, 1 / 6],
        "abstention": [0.25, 0.25],
        "unanswered": [0.25, 0.25],
        "unfinished": [0, 0],
    }
    assert found.values.keys() == expected.keys()
    for metric, values in expected.items():
        assert list(found.values[metric].values()) == pytest.approx(values), metric


def test_a_change_of_answer_is_read_from_greedy_replies(model, script):
    noise = map(str, itertools.count(100))

    def reply(prompt, temperature):
        if temperature:
            return next(noise)
        return "So it is 1" if "Why" in prompt and "Q1" in prompt else "9.0" if "Why" in prompt else "9"

    script(reply)
    settings = OWN | {"shots": 1, "explanations": "both"}
    greedy, sampled = (measured(settings | {"samples": n}, model, rows=ROWS[:3]).values for n in (1, 2))
    assert greedy["changed"] == sampled["changed"] == {"2": 1, "3": 0}
    assert (greedy["pass@1"], greedy["explained_pass@1"]) == ({"2": 0, "3": 0}, {"2": 1, "3": 0})


def test_a_number_that_the_limit_cut_is_no_answer():
    twelve = Problem("1", "Q", "12")
    assert not read_attempt(twelve, "It is 12", finished=False).right
    assert read_attempt(twelve, "It is 12", finished=True).right
    assert read_attempt(twelve, "12\n\nQuestion: What is 3", finished=False).right
    assert read_attempt(twelve, "12\n\nQuestion: What is 3", finished=False).finished
    assert not abstains("I know that it is 12.")


def test_examples_are_of_the_same_standard_and_are_never_scored():
    items = prepared(OWN | {"shots": 2, "prompt": "plain", "explanations": "both"}, rows=ROWS)
    assert [(item.text, item.group) for item in items] == [("Q7", "K"), ("Q2", "7"), ("Q3", "7"), ("Q4", "7")]
    assert items[0].content["prompts"] == [
        "Question: Q5\nAnswer: 5\n\nQuestion: Q6\nAnswer: 6\n\nQuestion: Q7\nAnswer:",
        "Question: Q5\nAnswer: Why 5.\nAnswer: 5\n\nQuestion: Q6\nAnswer: Why 6.\nAnswer: 6\n\n"
        "Question: Q7\nAnswer:",
    ]
    item, *_ = prepared(OWN | {"shots": 1, "template": "Solve {question} {x}"}, rows=ROWS)
    chat = [("user", "Solve Q5 {x}"), ("assistant", "5"), ("user", "Solve Q6 {x}")]
    messages, renderer = [{"role": role, "content": text} for role, text in chat], tiny_renderer()
    assert prompt_tokens(item, renderer) == [renderer.prompt(messages)]


def test_generated_problems_are_guessed_from_a_large_sample(model, script):
    script(lambda prompt, temperature: "1")
    task = {"kind": "graded", "standards": ["2.NBT.B.7"]}
    found = measured({"kind": "task", "task": task, "problems": 20, "samples": 64}, model)
    problems, known = (
        problem_set(GradedTask(**task), *size, seed=0) for size in (("test", 20), ("train", 1000))
    )
    assert list(found.values["pass@1"]) == [problem.id for problem in problems]
    assert found.baselines["pass@64"] == pytest.approx(guessing_pass_at_k(problems, 64, known))
    assert found.baselines["pass@64"] < 0.2 < 0.9 < guessing_pass_at_k(problems, 64)
    assert found.detail["guessing"] == {"2": found.baselines}


def test_a_number_of_problems_is_a_sample_of_a_sorted_source():
    rows = [{"question": f"Sum {n}", "answer": n} for n in range(400)]
    few, more = (
        {int(item.content["problem"]["answer"]) for item in prepared(OWN | {"problems": count}, rows=rows)}
        for count in (40, 80)
    )
    assert len(few) == 40 and few < more
    assert {answer // 100 for answer in few} == {0, 1, 2, 3}


def test_mathcamps_is_sampled_evenly_over_its_standards(shared_data):
    rows = json.loads((shared_data / "mathcamps.json").read_text())
    items = prepared(OWN | {"problems": 98, "shots": 2, "examples": "gcd"}, rows=rows)
    standards = [item.content["problem"]["standard"] for item in items]
    assert {standards.count(row["standard"]) for row in rows} == {2}
    assert "".join(dict.fromkeys(item.group for item in items)) == "K12345678"
    assert len({json.dumps(item.content["prompts"][0][:-1]) for item in items}) == 1


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({"problems": 9}, ROWS, "has 8 problems to score, and 9 are needed"),
        ({"shots": 5}, ROWS, "once 8 serve as examples"),
        ({"shots": 1, "explanations": "with"}, [r | {"explanation": ""} for r in ROWS], "no explanations"),
        ({}, [{"question": "Q"}], "has no answer"),
    ],
)
def test_rows_that_cannot_serve(settings, rows, message):
    with pytest.raises(InputError, match=message):
        prepared(OWN | settings, rows=rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "gcd"}, "either 'task'"),
        ({"samples": 4, "temperature": 0}, "all samples are the same"),
        ({"samples": 1025}, "1024"),
        ({"explanations": "both"}, "need examples"),
        ({"template": "Solve:"}, "no {question}"),
        ({"data": "", "task": "gcd", "group": "topic"}, "no columns"),
    ],
)
def test_settings_that_contradict(settings, message):
    with pytest.raises(ValidationError, match=message):
        TaskEval(**OWN | settings)


def test_a_plain_reply_with_no_limit_ends_soon_after_it_asks_a_question_of_its_own(tmp_path, monkeypatch):
    lengths = []

    def decode(self, tokens, prompt=()):
        lengths.append(len(tokens))
        return " 7\n\nQuestion: What is 2 + 2?"

    monkeypatch.setattr("forklab.text.render.Renderer.decode", decode)
    settings, rows = (
        {"kind": "task", "data": "rows", "prompt": "plain"},
        [{"question": "3 + 4?", "answer": 7}],
    )
    result = measured(settings, save_tiny(tmp_path), rows=rows)
    assert result.values["pass@1"] == {"1": 1} and result.values["unfinished"] == {"1": 0}
    assert max(lengths) == 64  # The context has room for over 200.
