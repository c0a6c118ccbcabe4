"""A checkpoint's past decides whether the answer checker's and LongRoPE's corrections change a key."""

import pytest

import forklab

STUDY = """
name: lineage
base: {init: {layers: 1, width: 16, heads: 2, context: 64, config: CONFIG}}
seeds: [0]
data:
  made: {generator: problems, rows: 8, options: {task: gcd}, template: "TEMPLATE"}
  own: {path: own.csv}
stages:
  first: {kind: pretrain, data: made, steps: 1, seq_len: 16}
  plain: {kind: grpo, task: gcd, steps: 1, max_len: 16, max_new_tokens: 2}
  second: {kind: pretrain, data: own, steps: 1, seq_len: 32}
  later: {kind: grpo, task: gcd, steps: 1, max_len: 16, max_new_tokens: 2}
  rewarded: {kind: grpo, task: gcd, steps: 1, max_len: 16, max_new_tokens: 2, reward: "own.py:reward"}
evals:
  solved: {kind: task, task: gcd, problems: 2, max_new_tokens: 2, after: [plain, later]}
  short: {kind: loss, data: own, seq_len: 16, after: later}
  moved: {kind: update_norm, after: later}
"""
LONGROPE = "{rope_parameters: {rope_type: longrope, long_factor: [2], original_max_position_embeddings: 16}}"


def touched(folder, correction, config="{}", template="{question} {answer}"):
    (folder / "own.csv").write_text("text\nSome words.\n")
    (folder / "own.py").write_text("def reward(prompt, completion, row): return 0.0\n")
    (folder / "study.yaml").write_text(STUDY.replace("CONFIG", config).replace("TEMPLATE", template))
    nodes = forklab.plan(folder / "study.yaml", store=folder / "store").nodes.values()
    return {node.label.split("/")[-1] for node in nodes if correction in node.identity.get("corrections", ())}


@pytest.mark.parametrize(
    ("template", "earlier"),
    [("{question} {answer}", set()), ("{question} So ${answer}$.", {"plain", "plain: solved"})],
)
def test_answers_are_checked_again_once_a_model_has_read_other_text(tmp_path, template, earlier):
    assert touched(tmp_path, "answer checker", template=template) == {"later", "later: solved", *earlier}


def test_longrope_touches_only_what_can_be_longer_than_its_switch(tmp_path):
    assert touched(tmp_path, "LongRoPE") == set()
    assert touched(tmp_path, "LongRoPE", LONGROPE) == {"second", "plain: solved", "later: solved"}
