"""`ablate` and `search`, from the study file to the report, on simulated scores."""

import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from forklab.errors import InputError
from forklab.randomness import stream
from forklab.report.answer import answer
from forklab.report.archive import read_records, write_records
from forklab.report.blocks import Gallery, Snippet, Table
from forklab.report.sections import SECTIONS
from forklab.runner.search import after_round, first_round, with_mix_records
from forklab.stats.records import ITEM_COLUMNS, Failure, Records, StageRun, Training
from forklab.stats.results import summarise
from forklab.study.document import parse_document
from forklab.study.load import load_study
from forklab.study.mixes import Ablate

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/search.py"))
loss_study, simulated_records, simulated_search = (
    BENCHMARK[name] for name in ("loss_study", "simulated_records", "simulated_search")
)
SEARCH = {"stage": "window", "goal": {"eval": "goal"}, "runs": 12}


def maths_helps(name, stage, shares):
    """The goal falls with maths, and `prose` rises with it."""
    return {"goal": -1, "prose": 1}[name] * shares[2]


def mixes(study):
    return {arm.name: arm.recipe.stages["window"].mix()[0].weights for arm in study.arms}


def blocks_of(records, results):
    sections = filter(None, (make(records, results) for make in SECTIONS))
    return [block for section in sections for block in section.blocks]


@pytest.mark.parametrize(
    "changes",
    [
        {"window.data.code": 0},
        {"stages.window.data.code": 0},
        {"window": {"data.code": 0}},
        {"window": {"data": {"code": 0}}},
    ],
)
def test_an_arm_changes_one_weight_as_a_sweep_does(changes):
    (swept,) = mixes(load_study(loss_study(sweep={"window.data.code": [0]}))).values()
    assert mixes(load_study(loss_study(arms={"a": changes}))) == {"a": swept}
    assert swept == {"web": 2 / 3, "maths": 1 / 3}


def test_a_dotted_weight_keeps_a_lone_source():
    study = load_study(loss_study(arms={"a": {"window.data.code": 1}}), {"window.data": "web"})
    assert mixes(study) == {"a": {"web": 0.5, "code": 0.5}}


def test_an_ablation_is_worded_by_source():
    content = loss_study(("goal", "prose"), ablate={"stage": "window", "add": {"maths": 0.2}})
    study = load_study(content, {"window.data": {"web": 3, "code": 1}})
    assert mixes(study) == {
        "control": {"web": 0.75, "code": 0.25},
        "without-web": {"code": 1},
        "without-code": {"web": 1},
        "with-maths": pytest.approx({"web": 0.6, "code": 0.2, "maths": 0.2}),
    }
    losses = {"goal": np.array([0, 0, -1]), "prose": np.array([-1, 0, -1])}
    records = simulated_records(study, lambda name, stage, shares: losses[name] @ shares, 0.001)
    results = summarise(records)
    (said,) = (each for each in answer(results) if each.text != results.next_step)
    text = " ".join([said.text, *said.details])
    for claim in ("`web` helps `prose` by 0.7", "`code` hurts `prose` by 0.2", "helps `goal` by 0."):
        assert claim in text
    assert "without-" not in text
    blocks = blocks_of(records, results)
    (table,) = (block for block in blocks if isinstance(block, Table) and block.name == "ablation")
    effects = {(row[0], row[3]): [cell.value for cell in row[6:9]] for row in table.rows}
    truths = {("web", "prose"): -0.75, ("code", "prose"): 0.25, ("maths", "goal"): -0.2, ("web", "goal"): 0}
    for cell, truth in truths.items():
        effect, low, high = effects[cell]
        assert low < effect < high and effect == pytest.approx(truth, abs=0.003)
    charts = [chart.name for block in blocks if isinstance(block, Gallery) for chart in block.charts]
    assert [name for name in charts if "ablation" in name] == ["heat-ablation"]


def test_clear_costs_do_not_hide_that_an_ablations_own_question_is_open():
    content = loss_study(
        ("goal", "prose"), ablate={"stage": "window", "margin": {"goal": 1e-6, "prose": 0.1}}
    )
    study = load_study(content, {"evals.prose.role": "cost"})
    results = summarise(
        simulated_records(study, lambda name, _, shares: (name == "prose") * shares[0], 0.001)
    )
    first, *others = answer(results)[0].text.splitlines()
    assert first == "The data cannot tell what any source of `window` does to `goal`."
    assert len(others) == 2 and all("`prose` by" in line for line in others)


@pytest.fixture(scope="module")
def held():
    content = loss_study(("goal", "prose"), search=SEARCH | {"hold": {"prose": 0.2}})
    return simulated_search(content, maths_helps, 0.01)


def test_the_best_mix_keeps_the_hold_and_is_confirmed_on_what_the_search_never_saw(held):
    results, search = summarise(held), held.design.search
    mixture = results.mixture
    assert 0.4 < mixture.weights["maths"] <= 0.45  # The control has 0.25, and the hold allows 0.2 more.
    assert mixture.beats_control and mixture.holds == {"prose": "held"}
    row = next(row for row in results.contrasts if row.name == mixture.confirmed)
    means = held.items.query("eval == 'goal' and stage == 'sft'").groupby("arm")["value"].mean()
    assert row.outcome == "better" and row.estimate == pytest.approx(means["best"] - means["control"])
    assert row.estimate == pytest.approx(0.25 - mixture.weights["maths"], abs=4 * 0.01 * (2 / 5) ** 0.5)
    assert (search.seed, list(row.per_seed), row.items) == (0, [1, 2, 3, 4, 5], 40)
    assert len(search.seen["goal"]) == 20 and not held.items["item"].isin(search.seen["goal"]).any()
    assert len({trial.shares for trial in search.trials if trial.round}) == 13


@pytest.mark.parametrize(("harm", "state"), [(-0.1, "held"), (0.1, "broken")])
def test_a_hold_is_judged_by_the_fresh_seeds(held, harm, state):
    items = held.items.copy()
    items.loc[(items["arm"] == "best") & (items["eval"] == "prose"), "value"] += harm
    results = summarise(replace(held, items=items))
    assert results.mixture.holds == {"prose": state}
    assert results.mixture.beats_control == (state == "held")
    assert ("breaks the hold on `prose`" in answer(results)[0].text) == (state == "broken")


def test_saved_records_give_the_same_answer_and_weights_to_paste(held, tmp_path):
    write_records(held, tmp_path)
    again = read_records(tmp_path)
    results = summarise(again)
    assert answer(results) == answer(summarise(held))
    (paste,) = (block for block in blocks_of(again, results) if isinstance(block, Snippet))
    weights = {name: share for name, share in results.mixture.weights.items() if share}
    assert parse_document(paste.text, "the report").content == {"data": weights}


def test_items_that_do_not_choose_cannot_change_a_proposal(held):
    study = first_round(load_study(loss_study(search=SEARCH)), (1, 1, 0.5))
    unseen = ~np.isin([f"q{at}" for at in range(60)], held.design.search.seen["goal"])

    def misleading(name, stage, shares):
        return maths_helps(name, stage, shares) + 100 * unseen * shares[2]

    first, second = (after_round(study, simulated_records(study, t, 0.01)) for t in (maths_helps, misleading))
    assert first.search == second.search and len(first.search.rounds) == 2
    assert max(mix[2] for mixes in first.search.rounds for mix in mixes) == 0.5


def test_the_goal_may_be_the_least_erosion():
    def truth(name, stage, shares):
        """Snippet gives the lowest loss at the end, and maths the smallest rise."""
        return -5 * shares[1] + (1 - shares[2]) * (stage == "sft")

    goal = {"eval": "goal", "from": "window", "to": "sft"}
    results = summarise(simulated_search(loss_study(search=SEARCH | {"goal": goal}), truth, 0.01))
    assert results.mixture.weights["maths"] > 0.7
    assert [(row.kind, row.estimate < 0) for row in results.contrasts] == [("protection", True)]


def test_a_fit_of_noise_recommends_and_confirms_nothing():
    records = simulated_search(loss_study(search=SEARCH), lambda *_: 0.0, 1.0)
    results = summarise(records)
    assert (results.mixture.trusted, results.mixture.weights, results.mixture.confirmed) == (
        False,
        None,
        None,
    )
    assert not results.contrasts and not results.alarms
    assert [each.text.split(",")[0] for each in answer(results)] == ["The search recommends no mix"]
    assert not any(isinstance(block, Snippet) for block in blocks_of(records, results))


def test_runs_that_diverged_are_named_and_an_error_ends_the_search():
    def truth(name, stage, shares):
        return np.nan if shares[1] > 0.5 else maths_helps(name, stage, shares)

    results = summarise(simulated_search(loss_study(search=SEARCH | {"runs": 16}), truth, 0.01))
    assert results.mixture.beats_control
    assert "runs that have no score" in json.dumps([each.details for each in answer(results)])

    study = first_round(load_study(loss_study(search=SEARCH)), (1, 1, 1))
    records = simulated_records(study, maths_helps, 0.01)
    failed = replace(records, design=replace(records.design, failures=(Failure("a node", "It broke."),)))
    assert after_round(study, failed) is None
    assert summarise(failed).mixture.weights is None
    assert (
        summarise(replace(failed, items=pd.DataFrame(columns=failed.items.columns))).mixture.weights is None
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search.stage": "windo"}, "search.stage: there is no stage 'windo'"),
        ({"search.goal.eval": "gaol"}, "search.goal.eval: there is no eval 'gaol'"),
        ({"search.hold.prose": 1}, "search.hold.prose: there is no eval"),
        ({"search.add": "web"}, "'web' is in the mix of 'window' already"),
        ({"search.goal.at": "base"}, "there is no stage from 'window' on called 'base'"),
        ({"evals.goal.after": "base"}, "'goal' runs after no stage that depends on 'window'"),
        ({"evals.goal": {"kind": "likelihood", "data": "test", "replies": "No"}}, "Add `better`"),
        (
            {
                "evals.up": {"kind": "loss", "data": "test", "better": "higher"},
                "search.goal.eval": ["goal", "up"],
            },
            "move the others to `hold`",
        ),
        ({"window.data": "web"}, "a search takes 2 to 256 sources"),
        ({"window.data": ["web", "code"]}, "reads a sequence of mixes"),
        ({"window.epochs": 1}, "Give `tokens` or `steps`"),
        ({"window.shared": True}, "Remove `shared`"),
        ({"arms": {"a": {}}}, "Remove `arms`"),
        ({"until": {"max_seeds": 9}}, "Remove `until`"),
        ({"search": None, "ablate": {"stage": "sft"}}, "Name candidates under `add`"),
        ({"search": None, "ablate": {"stage": "window"}, "evals": {}}, "no eval runs after"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(settings, message):
    with pytest.raises(InputError) as refusal:
        load_study(loss_study(search=SEARCH), settings)
    assert message in str(refusal.value)


def test_the_manual_s_studies_load():
    page = (Path(__file__).parents[2] / "docs/mixes.md").read_text()
    study, protection, search = (
        parse_document(text, "").content for text in re.findall(r"```yaml\n(.*?)```", page, re.S)
    )
    assert len(load_study(study).arms) == 5
    assert Ablate.model_validate(protection["ablate"]).to == "dpo@train/margin=0.5"
    assert load_study(study | search | {"ablate": None}).search.control == (0.6, 0.3, 0.1, 0)


@pytest.mark.parametrize("asked", [{"search": SEARCH}, {"ablate": {"stage": "window"}}])
def test_a_null_study_reshuffles_the_stage(asked):
    study = load_study(loss_study(**asked), null=True)
    assert [arm.recipe.stages["window"].reshuffle for arm in study.arms] == [0, 1] and not study.search


AT_MARGIN = "dpo@train/margin=1"
ACROSS = {"from": "sft", "to": AT_MARGIN}


def update_study(**keys):
    content = loss_study(**keys)
    content["stages"]["dpo"] = {"kind": "dpo", "data": "chats", "steps": 20}
    during = {"kind": "loss", "data": "test", "after": "sft", "every": {"dpo": 5}}
    prose = {"kind": "loss", "data": "test", "after": "window", "role": "cost"}
    return content | {"evals": {"goal": during, "other": during, "prose": prose}}


def update_records(study, start=lambda shares: 0.0):
    """Code slows DPO down, and maths lessens what `goal` loses for each unit of DPO's margin."""
    rows, runs = [], []
    for arm in study.arms:
        window = arm.recipe.stages["window"]
        shares = np.array([window.mix()[0].weights.get(name, 0) for name in BENCHMARK["SOURCES"]])
        speed, harm = 0.2 - 0.14 * shares[1], {"goal": 1 - shares[2], "other": 1}
        truths = {("prose", "window"): shares[2]}
        for name in harm:
            steps = {"sft": 0, "dpo": 20} | {f"dpo@{step}": step for step in range(0, 20, 5)}
            truths |= {(name, at): start(shares) + harm[name] * speed * step for at, step in steps.items()}
        log = tuple({"step": step + 1, "margin": speed * step} for step in range(20))
        for seed in study.seeds(arm.name):
            rng = stream("update", seed, arm.name)
            runs.append(StageRun(arm.name, seed, "dpo", f"{arm.name}-{seed}", False, "", Training(20), log))
            for (name, at), truth in truths.items():
                values = truth + 0.001 * (rng.normal() + rng.normal(size=30))
                rows += [(arm.name, seed, at, name, "loss", f"q{i}", v) for i, v in enumerate(values)]
    design = replace(BENCHMARK["simulated_design"](study), runs=tuple(runs))
    return with_mix_records(study, Records(design, pd.DataFrame(rows, columns=list(ITEM_COLUMNS))))


def ablated(start=lambda shares: 0.0, **ablate):
    asked = {"stage": "window", "add": {"code": 1, "maths": 0.5}, "margin": {"goal": 0.1, "other": 0.1}}
    records = update_records(load_study(update_study(ablate=asked | ablate), {"window.data": "web"}), start)
    return records, summarise(records)


def test_an_ablation_at_equal_progress_tells_a_source_that_protects_from_one_that_slows_the_update():
    def verdicts(results):
        return {(r.arm, r.eval): (round(r.estimate, 2), r.verdict) for r in results.contrasts if r.primary}

    assert verdicts(ablated(**ACROSS | {"to": "dpo"})[1])["with-code", "goal"] == (-2.8, "lower")
    records, results = ablated(**ACROSS)
    assert verdicts(results) == {
        ("with-code", "goal"): (0, "equivalent"),
        ("with-code", "other"): (0, "equivalent"),
        ("with-maths", "goal"): (-0.5, "lower"),
        ("with-maths", "other"): (0, "equivalent"),
    }
    blocks = blocks_of(records, results)
    (table,) = (block for block in blocks if isinstance(block, Table) and block.name == "ablation")
    findings = {(row[0], row[3]): row[4:6] for row in table.rows}
    assert findings["maths", "goal"] == [f"sft to {AT_MARGIN}", "protects"]
    assert findings["maths", "prose"] == ["window", "hurts"]
    said = answer(results)[0]
    assert "Adding `maths` protects `goal` from `sft` to train/margin = 1 in `dpo` by 0.5" in said.text


def test_an_ablation_shows_no_protection_that_a_gap_at_the_start_could_explain():
    _, results = ablated(lambda shares: 2 * shares[2], **ACROSS)
    (row,) = (row for row in results.contrasts if (row.arm, row.eval) == ("with-maths", "goal"))
    assert row.verdict == "inconclusive" and "starts 1 above control" in str(row.withheld)


def test_one_margin_gives_one_question_and_a_declared_primary_contrast_comes_first():
    asked = {"stage": "window", "at": "dpo@10", "margin": 0.1}
    (contrast,) = load_study(update_study(ablate=asked)).file.contrasts.values()
    assert (contrast.evals(), contrast.stages(), contrast.margin) == (("goal", "other"), ("dpo@10",), 0.1)
    own = {"own": {"kind": "difference", "eval": "prose", "at": "window", "primary": True}}
    study = load_study(update_study(ablate=asked | {"margin": {"goal": 0.1}}, contrasts=own))
    found = {name: (each.evals(), each.margin, each.primary) for name, each in study.file.contrasts.items()}
    assert found == {
        "ablation-goal": (("goal",), 0.1, False),
        "ablation": (("other",), None, False),
        "own": (("prose",), None, True),
    }


def test_a_search_at_equal_progress_passes_over_a_source_that_only_slows_the_update():
    def best(to):
        goal = {"eval": "goal", "from": "sft", "to": to, "margin": 0.05}
        search = SEARCH | {"goal": goal, "hold": {"prose": 0.2, "other": 5}}
        study = first_round(load_study(update_study(search=search)), (1, 1, 1))
        while following := after_round(study, records := update_records(study)):
            study = following
        results = summarise(records)
        return results.mixture, {row.name: row for row in results.contrasts}, records.design.search

    assert best("dpo")[0].weights["code"] > 0.5
    mixture, rows, search = best(AT_MARGIN)
    for trial in search.trials:
        assert trial.scores[0] == pytest.approx(1 - trial.shares[2], abs=0.01)
    assert mixture.beats_control and 0.4 < mixture.weights["maths"] <= 0.45
    assert rows["confirmation"].estimate == pytest.approx(0.25 - mixture.weights["maths"], abs=0.01)
    assert rows["confirmation"].margin == 0.05
    assert (rows["hold-other"].stages, rows["hold-prose"].stages) == ((AT_MARGIN,), ("window",))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ablate.to": None}, "both `from` and `to`"),
        ({"ablate.from": "dpo"}, "ablate.from: there is no stage before 'dpo' called 'dpo'"),
        ({"ablate.to": "dop@5"}, "there is no stage from 'window' on called 'dop'"),
        ({"ablate.from": "window"}, "no eval but a cost runs after both 'window' and 'dpo'"),
        ({"ablate.margin": {"gaol": 0.1}}, "ablate.margin: there is no eval 'gaol'"),
        ({"ablate.margin": {"prose": 0.1}, "evals.prose.after": "base"}, "'prose' runs nowhere that"),
        ({"evals.more": {"kind": "loss", "data": "test"}}, "Add it to evals.more.every"),
        (
            {"ablate": None, "search": SEARCH, "search.goal.at": "dpo@train/margin=auto"},
            "search.goal: `auto` moves with every mix",
        ),
    ],
)
def test_a_question_about_an_update_that_cannot_be_answered_is_refused(settings, message):
    with pytest.raises(InputError) as refusal:
        load_study(update_study(ablate={"stage": "window"} | ACROSS), settings)
    assert message in str(refusal.value)
