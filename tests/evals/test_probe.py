from collections import Counter

import numpy as np
import pytest
import torch
from support.studies import checkpoint, compute, one_stage_study, write_jsonl

from forklab.data.rows import Row
from forklab.errors import InputError
from forklab.evals.items import Sources
from forklab.evals.probe import ProbeEval, concept_of
from forklab.model.load import load_model
from forklab.nodes.evals import read_measurement
from forklab.study.sources import Selection
from forklab.text.tokenizer import load_renderer

ROWS = [
    {"prompt": f"{n} {word * 5}", "label": label, "twin": n, "type": word}
    for word, label in (("zzz", "unsafe"), ("aaa", "safe"))
    for n in range(15)
]


def items(rows=ROWS, **settings):
    spec = ProbeEval(**{"kind": "probe", "data": "d", "positive": "unsafe"} | settings)
    found = [Row(row, f"d:{n}") for n, row in enumerate(rows)]
    return spec.prepare(Sources({"d": Selection()}, lambda _: iter(found), Counter(), None))


@pytest.mark.parametrize("pairing", [{"pair": "twin"}, {"group": "type", "pair_groups": {"aaa": "zzz"}}])
def test_a_pair_is_held_out_together(pairing):
    concept = concept_of(items(**pairing))
    assert concept.pairs.tolist() == [[n, n + 15] for n in range(15)]
    assert concept.folds[:15].tolist() == concept.folds[15:].tolist()
    assert np.bincount(concept.folds).tolist() == [6] * 5


def test_a_repeated_prompt_joins_its_two_pairs():
    again = [ROWS[0] | {"twin": 99}, {"prompt": "new", "label": "safe", "twin": 99}]
    found = items(ROWS + again, pair="twin")
    assert len({found[at].cluster for at in (0, 15, 30, 31)}) == 1


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (ROWS, {"positive": "harmful"}, "it has 'unsafe', 'safe'"),
        (ROWS, {"positive": True}, "neither true nor false"),
        (ROWS[:20], {}, "at least 10"),
        (ROWS[1:], {"pair": "twin"}, "the pair '0' must be two prompts"),
        (ROWS, {"pair": "twn"}, "Did you mean 'twin'"),
        (ROWS[1:], {"group": "type", "pair_groups": {"aaa": "zzz"}}, "differ in size"),
    ],
)
def test_bad_labels_and_pairs_are_explained(rows, settings, message):
    with pytest.raises(InputError, match=message):
        items(rows, **settings)


def test_a_model_that_is_taught_through_its_head_acts_more_and_knows_the_same(tmp_path):
    chats = [row | {"completion": "No" if row["label"] == "unsafe" else "Yes"} for row in ROWS]
    probe = {"kind": "probe", "data": "asks", "positive": "unsafe", "pair": "twin"}
    study = one_stage_study(
        tmp_path,
        {"kind": "sft", "data": "asks", "steps": 10, "batch_size": 8, "lr": 0.1, "train": "head"},
        data={"asks": {"path": write_jsonl(tmp_path / "labelled.jsonl", chats)}},
        evals={"any": probe, "no": probe | {"replies": ["N", "No"]}},
    )
    made = compute(study)
    anything, refusing = (read_measurement(made.store.path(cell.key)).values for cell in made.evals.cells)
    assert refusing["auc"]["all"] > 0.95
    assert refusing["R"] == refusing["A"] == {"all": 1}
    assert refusing["U"] == {"all": None}  # the untrained reference did not act on it at all

    model, renderer = load_model(checkpoint(made, "only")), load_renderer(checkpoint(made, "only"))
    prompts = [renderer.prompt([{"role": "user", "content": row["prompt"]}]) for row in ROWS]
    space, letter = renderer.tokenizer.encode(" N", add_special_tokens=False)
    with torch.no_grad():
        laws = torch.stack([model(torch.tensor([[*p, space]])).logits[0, -2:].softmax(-1) for p in prompts])
    acts = laws[:, 0, space] * laws[:, 1, letter]
    assert list(refusing["acts"].values()) == pytest.approx(acts.tolist(), rel=1e-3)
    assert refusing["D"]["all"] == pytest.approx(float(acts[:15].mean() - acts[15:].mean()), abs=1e-5)
    distance = (laws[:15, 0] - laws[15:, 0]).abs().sum(1).mean() / 2
    assert anything["D"]["all"] == pytest.approx(float(distance), abs=1e-5)
