import re

import jsonschema
import pytest

from forklab.evals.judges import bounded_regex
from forklab.evals.judges.base import Exchange
from forklab.evals.judges.check import CheckJudge

SLOW, ENDLESS = "^(a|a)+$", "a" * 60 + "!"
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_2019 = {"$schema": "https://json-schema.org/draft/2019-09/schema"}
NAMES = {"patternProperties": {SLOW: {}}}


@pytest.mark.parametrize(
    ("check", "reply"),
    [
        ({"regex": SLOW}, "@"),
        ({"regex": SLOW, "negate": True}, "@"),
        ({"schema": {"pattern": SLOW}}, '"@"'),
        ({"schema": DRAFT_7 | {"pattern": SLOW, "items": {"$ref": "#"}}}, '["@"]'),
        ({"schema": NAMES}, '{"@": 1}'),
        ({"schema": {"additionalProperties": False} | NAMES}, '{"@": 1}'),
        ({"schema": {"unevaluatedProperties": False} | NAMES}, '{"@": 1}'),
        ({"schema": DRAFT_2019 | {"unevaluatedProperties": False} | NAMES}, '{"@": 1}'),
    ],
)
def test_a_pattern_that_never_ends_gives_no_verdict(check, reply, monkeypatch, tmp_path):
    monkeypatch.setattr(bounded_regex, "CPU_SECONDS", 0.05)
    exchanges = [Exchange("", reply.replace("@", text)) for text in (ENDLESS, "aa", ENDLESS * 2)]
    judged = CheckJudge(checks=[check, {"max_chars": 100}]).scoring(tmp_path)(exchanges, None)
    assert judged.verdicts["pass_rate"] == [None, float("negate" not in check), 0]
    assert SLOW in judged.notes[0] and "on 2 of" in judged.notes[0]
    assert jsonschema._keywords.re is re


@pytest.mark.parametrize(
    "pattern",
    [
        "x{e}",
        r"x\{e}",
        "{s}",
        "x{2}",
        "x{,1}y",
        "[{}]",
        r"\N{BULLET}",
        r"(?i)X\b",
        r"(x)\1",
        r"^\w+$",
        r"\\{i}",
    ],
)
def test_a_pattern_means_what_it_does_in_python(pattern):
    for text in ("x{e}", "xx", "y", "{s}", "•", "é", "", "\\{i}"):
        assert bounded_regex.search(pattern, text) == bool(re.search(pattern, text)), text
