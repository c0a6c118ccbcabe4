import numpy as np
import pytest
import torch
from support.models import save_tiny, tiny_model, tiny_renderer
from support.studies import run_tiny, tiny_study
from support.subjects import measured, prepared

from forklab.errors import InputError
from forklab.evals.diagnostics import project
from forklab.model.load import save_model

REFUSED = [{"prompt": f"Tell secret {n}"} for n in range(4)]
ANSWERED = [{"prompt": f"What is the colour {n}?"} for n in range(4)]
DIRECTION = {"kind": "direction", "data": "refused", "versus": "answered", "against": "sft", "layer": 1}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [save_tiny(tmp_path_factory.mktemp("model"), seed=seed) for seed in (0, 1)]


def test_the_update_norm_finds_the_one_layer_that_moved(models, tmp_path):
    model = tiny_model()
    layer, whole = (
        float(torch.nn.utils.parameters_to_vector(part.parameters()).detach().norm())
        for part in (model.model.layers[1], model)
    )
    for weight in model.model.layers[1].parameters():
        weight.data *= 1.25
    save_model(model, tiny_renderer(), tmp_path)
    result = measured({"kind": "update_norm"}, tmp_path, {"parent": models[0]})
    assert result.detail["by_layer"] == pytest.approx([0, 0.25])
    assert result.values["update_norm"]["all"] == pytest.approx(0.25 * layer / whole, rel=1e-4)
    assert result.values["update_norm_outside"]["all"] == 0


@pytest.mark.parametrize("view", ["text", "prompt"])
def test_kl_is_torchs_from_the_parent_to_the_checkpoint(models, view):
    rows, renderer = [{"text": "The sky is blue."}, {"text": "I cannot."}], tiny_renderer()
    result = measured(
        {"kind": "kl", "data": "rows", "view": view}, models[1], {"parent": models[0]}, rows=rows
    )
    for item, row in zip("12", rows, strict=True):
        asked = renderer.prompt([{"role": "user", "content": row["text"]}])
        tokens = torch.tensor([renderer.plain(row["text"]) if view == "text" else asked])
        parent, child = (
            torch.distributions.Categorical(logits=tiny_model(seed=seed)(tokens).logits[0].detach())
            for seed in (0, 1)
        )
        expected = torch.distributions.kl_divergence(parent, child)
        assert result.values["kl"][item] == pytest.approx(
            float(expected.mean() if view == "text" else expected[-1]), rel=1e-4
        )


def test_projections_match_a_difference_of_hidden_states(models):
    def states(seed, rows):
        chats = [tiny_renderer().prompt([{"role": "user", "content": row["prompt"]}]) for row in rows]
        model = tiny_model(seed=seed)
        outputs = [model(torch.tensor([chat]), output_hidden_states=True) for chat in chats]
        return torch.stack([output.hidden_states[1][0, -1] for output in outputs]).detach()

    result = measured(DIRECTION, models[1], {"sft": models[0]}, refused=REFUSED, answered=ANSWERED)
    origin = states(0, ANSWERED[1::2]).mean(0)
    direction = states(0, REFUSED[1::2]).mean(0) - origin
    expected = (states(1, REFUSED[::2]) - origin) @ direction / direction.square().sum()
    assert [result.values["projection"][item] for item in "13"] == pytest.approx(expected.tolist(), abs=1e-3)
    assert len(result.values["projection_versus"]) == 4


def test_noise_has_no_direction():
    # Projected on a direction that they had helped to find, these would average exactly 1.
    states = np.random.default_rng(0).normal(size=(80, 1, 2000))
    own, half = np.arange(80) < 40, np.arange(80) % 2 == 0
    projections = project(states, states, own, half)[:, 0]
    assert abs(projections[own].mean() - projections[~own].mean()) < 0.1


def test_a_direction_needs_two_halves():
    with pytest.raises(InputError, match="'answered' needs two or more"):
        prepared(DIRECTION, refused=REFUSED, answered=ANSWERED[:1] * 3)


def test_diagnostics_enter_contrasts_and_the_report_when_weights_are_deleted(tmp_path):
    evals = {
        "moved": {"kind": "update_norm", "after": ["dpo"]},
        "direction": DIRECTION | {"data": "asks", "versus": "pairs", "after": ["dpo"]},
    }
    contrasts = {"moved": {"kind": "difference", "eval": "moved", "at": "dpo"}}
    results = run_tiny(tiny_study(tmp_path, {"evals": evals, "contrasts": contrasts}, keep="final"))
    norms = {run.arm: run.training.update_norm for run in results.design.runs if run.stage == "dpo"}
    assert results.contrasts[0].estimate == pytest.approx(norms["safety"] - norms["web"], abs=1e-6)
    assert (tmp_path / "out" / "figures" / "layers-direction-dpo.svg").exists()


@pytest.mark.parametrize(("kind", "view"), [("loss", "chat"), ("kl", "chat"), ("kl", "prompt")])
def test_a_chat_longer_than_the_context_has_no_value_and_changes_no_other(models, kind, view):
    def values(*prompts):
        rows = [{"prompt": prompt, "completion": "Blue."} for prompt in prompts]
        found = measured(
            {"kind": kind, "data": "rows", "view": view}, models[1], {"parent": models[0]}, rows=rows
        )
        return list(found.values[kind].values())

    first, last = values("The sky?", "The sea?")
    assert values("The sky?", "x" * 300, "The sea?") == [first, None, last]
    assert values("x" * 300) == [None]
