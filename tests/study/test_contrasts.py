import pytest
from pydantic import TypeAdapter, ValidationError

from forklab.study.contrasts import Contrast

CONTRAST = TypeAdapter(Contrast)


def test_a_contrast_names_what_it_refers_to():
    spelling = {"kind": "trend", "eval": ["a", "b"], "from": "sft", "to": "dpo", "over": "dose"}
    trend = CONTRAST.validate_python({**spelling, "arm": "last", "against": "first"})
    assert trend.evals() == ("a", "b")
    assert trend.stages() == ("sft", "dpo")
    assert trend.arms() == ("last", "first")
    assert trend.factors() == ("dose",)
    assert CONTRAST.validate_python(trend.model_dump(by_alias=True)) == trend


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"kind": "match", "at": "sft"}, "margin"),
        ({"kind": "match", "at": "sft", "margin": 0}, "greater than 0"),
        ({"kind": "protection", "from": "sft", "to": "sft"}, "both 'sft'"),
        ({"kind": "trend", "over": "dose", "at": "sft", "to": "dpo"}, "either `at`"),
        ({"kind": "order", "at": "sft", "arm": "x", "against": "x"}, "two different arms"),
        ({"kind": "interaction", "at": "sft", "over": ["dose", "dose"]}, "two different factors"),
        ({"kind": "difference", "at": "sft", "eval": ["a", "a"]}, "twice"),
        ({"kind": "ranking", "at": "sft", "eval": {"a": 2, "b": 0}}, "greater than 0"),
        ({"kind": "ranking", "at": "sft", "eval": {}}, "empty"),
    ],
)
def test_a_senseless_contrast_is_refused(fields, complaint):
    with pytest.raises(ValidationError, match=complaint):
        CONTRAST.validate_python({"eval": "a", **fields})
