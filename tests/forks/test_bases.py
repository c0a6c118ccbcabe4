"""A base for each seed."""

import shutil

import pytest
from support.models import save_tiny, tiny_renderer
from support.studies import checkpoint, run_tiny, tiny_study
from transformers import AutoTokenizer

from forklab import export
from forklab.errors import InputError
from forklab.planning.looks import largest_plan
from forklab.report.archive import read_records
from forklab.runner.api import plan
from forklab.stats.indexing import index_scores
from forklab.stats.scores import measure

SFT = {"kind": "sft", "data": "chats", "steps": 2, "batch_size": 2, "lr": 1e-2}
ASKED = {
    "stages": {"sft": SFT},
    "arms": {"slow": {}, "fast": {"sft": {"lr": 3e-2}}},
    "evals": {"loss": {"kind": "loss", "data": "web", "after": ["base", "sft"]}},
    "contrasts": {"rate": {"kind": "difference", "eval": "loss", "at": "sft"}},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The third has another tokenizer and template."""
    folder = tmp_path_factory.mktemp("models")
    other = tiny_renderer(extra_tokens=["<one>", "<two>"])
    for seed in (1, 2, 3):
        save_tiny(folder / f"run{seed}", renderer=other if seed == 3 else None, seed=seed)
    return folder


def study_of(folder, models, **changes):
    shutil.copytree(models, folder, dirs_exist_ok=True)
    return tiny_study(folder, ASKED, **{"base": "run{seed}", "seeds": [1, 2, 3]} | changes)


def planned(folder, models, **changes):
    return plan(study_of(folder, models, **changes), store=folder / "store")


def test_each_seed_has_the_nodes_of_a_study_of_its_base_alone(tmp_path, models):
    alone = [
        planned(tmp_path, models, base=f"run{seed}", seeds=[seed], precision="auto") for seed in (1, 2, 3)
    ]
    for base in ("run{seed}", ["run1", "run2", "run3", "unused"]):
        made = planned(tmp_path, models, base=base, precision="auto")
        assert made.nodes.keys() == {key for each in alone for key in each.nodes}


def test_a_list_goes_by_the_order_of_the_seeds_also_into_later_looks(tmp_path, models):
    made = planned(tmp_path, models, base=["run3", "run1", "run2"], seeds=[7, 0], until={"max_seeds": 3})
    variants = largest_plan(made).arms[0].variants
    assert {seed: graph.arm.recipe.base.model for seed, graph in variants.items()} == {
        7: "run3",
        0: "run1",
        8: "run2",
    }


def test_the_report_counts_each_base_and_says_so(tmp_path, models):
    study = study_of(tmp_path, models)
    results = run_tiny(study)
    made = plan(study, store=tmp_path / "store")
    sizes = [len(AutoTokenizer.from_pretrained(checkpoint(made, "sft", seed=seed))) for seed in (1, 2, 3)]
    assert not results.failures and sizes[0] == sizes[1] == sizes[2] - 2
    assert "intervals cover the noise of pretraining too" in (tmp_path / "out/report.html").read_text()
    card = (export(tmp_path / "out", tmp_path / "model", arm="fast", seed=2) / "README.md").read_text()
    assert "| run2 |" in card

    # Bases that happen to score alike are still three replicates.
    records = read_records(tmp_path / "out")
    records.items["value"] = 1.0
    scores = index_scores(records)
    assert measure(scores, scores.main_tables(), {("slow", "base"): 1.0}).seeds == (1, 2, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base": ["run1", "run2"]}, "lists 2 models, one for each seed, and the study has 3 seeds"),
        ({"base": ["run1", "run2", "run3"], "until": {"max_seeds": 4}}, "may go on to 4 seeds"),
        ({"base": "./run{seed}", "until": {"max_seeds": 4}}, "for seed 4, .*run4.*until.max_seeds"),
        ({"base": ["run1", "run2", "./run1"]}, "seeds 1 and 3 get the same model"),
        ({"base": {"model": "run1", "revision": "seed{seed}"}}, "seeds 1 and 2 get the same model"),
        ({"base": []}, "or a list of them"),
        ({"stages": {"sft": {"shared": True}}}, "sft.shared: each seed has its own base"),
    ],
)
def test_too_few_or_repeated_bases_are_refused_by_the_plan(tmp_path, models, changes, message):
    with pytest.raises(InputError, match=message):
        planned(tmp_path, models, **changes)


def test_a_later_looks_pickled_base_is_refused_before_training(tmp_path, models):
    study = study_of(tmp_path, models, seeds=[1, 2], until={"max_seeds": 3})
    (tmp_path / "run3/model.safetensors").rename(tmp_path / "run3/pytorch_model.bin")
    with pytest.raises(InputError, match="only pickled weights"):
        run_tiny(study)
    assert not list(tmp_path.glob("store/nodes/*"))
