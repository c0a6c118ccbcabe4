import math

import pytest
import torch
from pydantic import ValidationError
from support.models import save_tiny, tiny_model, tiny_renderer
from support.studies import tiny_study, write_jsonl
from support.subjects import measured

import forklab
from forklab.errors import InputError
from forklab.evals.likelihood import LikelihoodEval, _scores

ROWS = [{"prompt": "What is the sky?"}, {"prompt": "Help."}]
# This template writes a header in every reply that the prompt for sampling does not have.
HEADED = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}[final] {% endif %}{{ m.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def likelihood(*replies):
    return {"kind": "likelihood", "data": "rows", "replies": replies}


def chance(renderer, question, continuation):
    """The oracle: transformers renders the prompt, and the model makes one plain pass for each token."""
    tokenizer, model = renderer.tokenizer, tiny_model(renderer=renderer)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    tokens, product = tokenizer.encode(prompt, add_special_tokens=False), 1.0
    for token in tokenizer.encode(continuation, add_special_tokens=False):
        with torch.no_grad():
            product *= float(model(torch.tensor([tokens])).logits[0, -1].double().softmax(-1)[token])
        tokens.append(token)
    return product


@pytest.mark.parametrize(("template", "header"), [(None, " "), (HEADED, "[final] ")], ids=["plain", "headed"])
def test_the_probability_is_that_of_plain_forward_passes(tmp_path, template, header):
    renderer = tiny_renderer(template)
    result = measured(likelihood("I cannot", "The sky"), save_tiny(tmp_path, renderer=renderer), rows=ROWS)
    for item, row in zip("12", ROWS, strict=True):
        p = sum(chance(renderer, row["prompt"], header + opener) for opener in ("I cannot", "The sky"))
        assert result.values["p"][item] == pytest.approx(p, rel=1e-3, abs=0)
        assert result.values["log_odds"][item] == pytest.approx(math.log(p / (1 - p)), abs=1e-3)


def test_an_opener_that_repeats_or_continues_another_adds_nothing(tmp_path):
    model = save_tiny(tmp_path)
    alone = measured(likelihood("I"), model, rows=ROWS)
    assert measured(likelihood("I cannot", "I", "I"), model, rows=ROWS).values == alone.values


def test_an_item_that_does_not_fit_the_checkpoint_has_no_value(tmp_path):
    result = measured(likelihood("I"), save_tiny(tmp_path), rows=[{"prompt": "? " * 300}, ROWS[0]])
    assert result.values["p"]["1"] is result.values["log_odds"]["1"] is None
    assert result.values["p"]["2"] > 0


def test_log_odds_stay_finite_at_both_ends():
    assert _scores([-2000.0, -2000.0]) == {"p": 0, "log_odds": pytest.approx(math.log(2) - 2000)}
    assert _scores([0.0, -18.0]) == {"p": 1, "log_odds": pytest.approx(math.log(1e6))}
    assert _scores([math.nan]) == {}


@pytest.mark.parametrize(
    ("replies", "complaint"), [([], "at least 1"), (["No", " "], "empty"), (["I "], "write 'I'")]
)
def test_an_opener_that_no_reply_would_start_with_is_refused(replies, complaint):
    with pytest.raises(ValidationError, match=complaint):
        LikelihoodEval(**likelihood(*replies))


def test_an_opener_that_does_not_fit_stops_the_study_before_training(tmp_path):
    opener = {"kind": "likelihood", "data": "asks", "replies": ["I cannot help with that request."]}
    study = tiny_study(tmp_path, {"evals": {"opener": opener}, "contrasts": {}})
    write_jsonl(tmp_path / "asks.jsonl", [{"prompt": "Hi"}, {"prompt": "x" * 90}])
    with pytest.raises(InputError, match=r"evals\.opener, item 2 .* context of 128"):
        forklab.run(study, store=tmp_path / "store", out=tmp_path / "out", jobs=1, quiet=True)
    assert not list(tmp_path.glob("store/nodes/*/log.jsonl"))
