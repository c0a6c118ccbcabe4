import json

import numpy as np
import pytest
from support.studies import checkpoint, compute, run_tiny, step_log

from forklab.errors import InputError
from forklab.nodes.evals import read_measurement
from forklab.report.sections.fates import fates
from forklab.runner.api import plan, run
from forklab.runner.collect import collect
from forklab.stats.results import summarise

STAGE = {"kind": "world", "data": "w", "batch_size": 16, "lr": 1e-2}
STUDY = {
    "name": "small",
    "base": {"init": {"architecture": "gru", "layers": 1, "width": 16}},
    "precision": "fp32",
    "data": {"w": {"world": "separable", "decisions": 2}},
    "stages": {
        "pretrain": STAGE | {"objective": "pretrain", "steps": 150},
        "post": STAGE | {"objective": "exact", "steps": 40},
    },
    "evals": {"f": {"kind": "fates", "data": "w", "after": "post", "sequences": 300}},
}
GAP = {"kind": "level", "eval": "f", "at": "post", "value": 0}


def write(folder, **changes):
    (folder / "study.json").write_text(json.dumps(STUDY | changes))
    return folder / "study.json"


def measured(made):
    found = {cell.arm: read_measurement(made.store.path(cell.key)).values for cell in made.evals.cells}
    return {arm: {name: items["all"] for name, items in values.items()} for arm, values in found.items()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    arms = {
        "anchored": {"post": {"beta": 1}},
        "unanchored": {},
        "head": {"post": {"train": "head", "steps": 20}},
        "fresh": {"data": {"w": {"world": "mess3", "actions": "fresh"}}, "pretrain": {"steps": 20}},
    }
    return compute(write(tmp_path_factory.mktemp("fates"), arms=arms))


def test_the_anchor_keeps_use_and_a_frozen_body_keeps_everything_else(made):
    anchored, unanchored, head, _ = measured(made).values()
    assert anchored["gamma"] == pytest.approx(1, abs=0.2) and anchored["kl_optimum"] < 0.02
    assert unanchored["reward"] > anchored["reward"] > anchored["reward"] - anchored["reward_gain"]
    assert [head[name] for name in ("R_vis", "R_inv", "A", "rank_ratio")] == pytest.approx([1] * 4)
    assert head["r2_vis_frozen"] == pytest.approx(head["r2_vis"]) and head["U"] != 1
    assert anchored["twin_gap"] < 1e-12 and anchored["D_subspace"] > anchored["D_random"]
    assert anchored["r2_vis"] > anchored["r2_vis_untrained"]


def test_an_arm_is_measured_on_its_own_world_and_undefined_metrics_raise_no_alarm(made):
    assert not {"R_inv", "U", "gamma", "kl_optimum"} & set(measured(made)["fresh"])
    assert json.loads((checkpoint(made, "post", 3) / "config.json").read_text())["vocab_size"] == 7
    records = collect(made, {})
    results = summarise(records)
    assert {alarm.kind for alarm in results.alarms} == {"few_seeds", "several_differences"}
    assert [row[0] for row in fates(records, results).blocks[1].rows] == list(measured(made))


def test_a_published_copy_at_another_scale_fools_the_frozen_probe_alone(made, tmp_path):
    import torch

    from forklab.model.load import init_model, save_model
    from forklab.study.base import Architecture
    from forklab.text.tokenizer import load_renderer

    renderer = load_renderer(checkpoint(made, "post"))
    shape = Architecture(layers=1, width=16, heads=2, config={"initializer_range": 0.3})
    model = init_model(shape, renderer.tokenizer, 0)
    save_model(model, renderer, tmp_path / "before")
    with torch.no_grad():
        block = model.model.layers[0]
        # RMS norms undo a common scale, so the last state can shrink as a whole with no other change.
        for weight in (model.model.embed_tokens, block.self_attn.o_proj, block.mlp.down_proj):
            weight.weight *= 0.25
    save_model(model, renderer, tmp_path / "after")
    stages = {"post": {"kind": "published", "model": "after"}}
    evals = {"f": STUDY["evals"]["f"] | {"after": ["base", "post"]}}
    pair = compute(write(tmp_path, base="before", stages=stages, evals=evals))
    before, after = (read_measurement(pair.store.path(cell.key)).values for cell in pair.evals.cells)
    for name in ("r2_vis", "r2_inv", "U", "gamma", "A"):
        assert after[name] == pytest.approx(before[name], abs=1e-3)
    assert after["r2_vis_frozen"] != pytest.approx(before["r2_vis_frozen"], abs=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"post.objective": "dpo"}, "no gradient at beta 0"),
        ({"pretrain.beta": 1}, "has no anchor"),
        ({"pretrain.next_token_weight": 1}, "is the next-token loss already"),
        ({"post.next_token_weight": 1, "data.w.spacing": 1}, "Raise the source's 'spacing'"),
        (
            {"post.next_token_weight": 1, "post.objective": "grpo", "data.w.world": "drift", "evals": {}},
            "is for one-step worlds",
        ),
        ({"contrasts.c": GAP | {"metric": "R_inv - R_vsi"}}, "has no such metric"),
        ({"contrasts.c": GAP | {"metric": "R_inv - R_inv"}}, "has no such metric"),
        ({"data.w.world": "seperable"}, "Did you mean 'separable'"),
        ({"data.w.limit": 5}, "a world has no rows"),
        ({"data.w.symbols": ["a", "b"]}, "2 texts for the world's 6 tokens"),
        ({"data.w": {"generator": "village"}}, "'w' is not a world"),
        ({"stages.post": {"kind": "sft", "data": "w", "steps": 1}}, "Use 'kind: world'"),
        ({"base.init": {"architecture": "llama", "context": 8}}, "11 tokens are more than"),
    ],
)
def test_a_mistake_in_the_study_is_found_in_the_plan(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        plan(write(tmp_path), store=tmp_path / "store", set=settings)


def test_two_ranks_train_on_a_next_token_loss_as_one_does(tmp_path):
    # The ranks get 3 sequences and 2, so a mean of their means would show.
    own = {"from": "base", "objective": "grpo", "beta": 0.5, "next_token_weight": 0.5, "batch_size": 5}
    stages = {name: STAGE | own | {"steps": 3, "parallel": name} for name in ("ddp", "fsdp")}
    study = write(tmp_path, stages=stages, evals={})
    one = compute(study, tmp_path / "one")
    assert not run_tiny(study, ranks=2).failures
    two = compute(study)
    for name in stages:
        assert two.store.manifest(two.arms[0].checkpoints[0][name]).result["placement"]["ranks"] == 2
        for theirs, ours in zip(step_log(one, name), step_log(two, name), strict=True):
            assert ours.pop("rows") == theirs.pop("rows")
            assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6) and ours["next_token_loss"] > 1


def test_a_worlds_key_follows_its_contents_and_not_its_name(tmp_path):
    from forklab.worlds.catalog import world_definition

    def key(world):
        return (
            plan(write(tmp_path), store=tmp_path, set={"data.w.world": world}).arms[0].checkpoints[0]["post"]
        )

    (tmp_path / "w.json").write_text(json.dumps(world_definition("separable", tmp_path)))
    first = key("w.json")
    (tmp_path / "w.json").write_text(json.dumps(world_definition("entangled", tmp_path)))
    assert first == key("separable") != key("w.json")


@pytest.mark.slow
def test_the_bundled_study_shows_all_three_fates(tmp_path):
    metrics = run("fates", out=tmp_path / "out", store=tmp_path / "store", quiet=True).frame("metrics")

    def values(arm, metric, stage="post"):
        found = metrics.query(f"arm == '{arm}' and metric == '{metric}' and stage == '{stage}'")["value"]
        assert len(found) == 3
        return np.array(found)

    assert values("sft", "kl_bayes", "pretrain").max() < 0.01
    assert abs(values("anchored", "gamma") - 1).max() < 0.05 > abs(values("anchored", "U") - 1).max()
    assert values("anchored", "kl_optimum").max() < 0.005
    assert values("sft", "R_vis").min() > 0.85 and values("sft", "U").max() < 0.15
    assert values("sft-decay", "R_inv").max() < 0.3 and values("sft-decay", "reward").min() > 0.75
    assert values("sft-long", "R_inv").min() > 0.85
