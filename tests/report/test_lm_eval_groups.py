import json
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest

from forklab.errors import InputError
from forklab.report.analysis import analyze
from forklab.report.importers.groups import SUBJECTS

# The questions of each task, and how many of them the arms `web` and `maths` get right.
TASKS = {
    "mmlu_anatomy": (10, 5, 10),
    "mmlu_virology": (30, 15, 12),
    "mmlu_anatomy_generative": (10, 1, 2),
    "mmlu_virology_generative": (10, 1, 4),
    "mmlu_pro_philosophy": (10, 1, 1),
    "arc_easy": (20, 10, 14),
}


@pytest.fixture
def logs(tmp_path):
    for (index, arm), seed, (task, (size, *right)) in product(
        enumerate(["web", "maths"]), "01", TASKS.items()
    ):
        (folder := tmp_path / arm / seed / "sft").mkdir(parents=True, exist_ok=True)
        samples = [{"doc_id": n, "metrics": ["acc"], "acc": int(n < right[index])} for n in range(size)]
        (folder / f"samples_{task}.jsonl").write_text("\n".join(map(json.dumps, samples)))
    return tmp_path


def differences(logs, **options):
    return {row.eval: row.estimate for row in analyze(logs, control="web", **options).contrasts}


def test_every_question_counts_once_and_mmlu_is_one_benchmark(logs):
    expected = {"mmlu": 2 / 40, "mmlu_generative": 4 / 20, "mmlu_pro_philosophy": 0, "arc_easy": 4 / 20}
    assert differences(logs) == pytest.approx(expected | {"overall": sum(expected.values()) / 4})


def test_a_subject_can_still_be_named(logs):
    assert differences(logs, evals=["mmlu_anatomy"]) == pytest.approx({"mmlu_anatomy": 0.5})


def test_a_subject_that_one_run_lacks_is_missing_there(logs, caplog):
    (logs / "maths/1/sft/samples_mmlu_virology.jsonl").unlink()
    results = analyze(logs, control="web")
    assert "mmlu_anatomy" not in {row.eval for row in results.contrasts}
    assert [row.missing for row in results.metrics if row.eval == "mmlu" and row.arm == "maths"] == [0, 30]
    assert "no log in maths/1/sft" in caplog.text and "mmlu_virology" in caplog.text


def write(folder, tasks, summary, prompt=lambda arm, seed, stage: "Q", stages=("sft",)):
    """Logs of two arms. `tasks` is like TASKS with the metric last, and `summary` a function of the arm."""
    for (index, arm), seed, stage in product(enumerate(["web", "maths"]), range(3), stages):
        (run := folder / arm / str(seed) / stage / "model").mkdir(parents=True)
        for task, (size, *right, metric) in tasks.items():
            samples = [
                {"doc_id": n, "metrics": [metric], metric: int(n < right[index])}
                | {"prompt_hash": f"{prompt(arm, seed, stage)}{n}"}
                for n in range(size)
            ]
            (run / f"samples_{task}_2025-03-01T10-00-00.1.jsonl").write_text(
                "\n".join(map(json.dumps, samples))
            )
        (run / "results_2025-03-01T10-00-00.1.json").write_text(json.dumps(summary(arm)))
    return folder


SUITE = {"law": (10, 2, 7, "acc"), "art": (40, 20, 16, "acc"), "sums": (20, 10, 8, "exact_match")}
NESTED = {"suite": ["exam", "sums"], "exam": ["arts", "law"], "arts": ["art"], "sums": []}


@pytest.mark.parametrize(("by_size", "expected"), [(True, 1 / 50), (False, (0.5 - 0.1) / 2)])
def test_any_group_is_pooled_as_lm_eval_pools_it(tmp_path, by_size, expected):
    def summary(arm):
        law, art = (0.2, 0.5) if arm == "web" else (0.7, 0.4)
        scores = {"law": law, "art": art, "exam": (law + 4 * art) / 5 if by_size else (law + art) / 2}
        return {"group_subtasks": NESTED, "results": {name: {"acc,none": x} for name, x in scores.items()}}

    found = differences(write(tmp_path, SUITE, summary))
    assert found == pytest.approx({"exam": expected, "sums": -0.1, "overall": (expected - 0.1) / 2})
    assert differences(tmp_path, evals=["law", "exam"])["exam"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("web", "maths", "cause"),
    [
        ({"n-shot": {"law": 0}}, {"n-shot": {"law": 5}}, "few-shot"),
        ({"versions": {"law": 1.0}}, {"versions": {"law": 2.0}}, "version"),
        ({"chat_template_sha": None}, {"chat_template_sha": "ab"}, "chat template"),
        ({"system_instruction": None}, {"system_instruction": "Be brief."}, "system"),
        ({"config": {"gen_kwargs": None}}, {"config": {"gen_kwargs": {"temperature": 1}}}, "generation"),
    ],
)
def test_arms_with_other_settings_are_told_apart(tmp_path, web, maths, cause):
    write(tmp_path, {"law": SUITE["law"]}, {"web": web, "maths": maths}.get)
    results = analyze(tmp_path, control="web")
    assert results.design.evals[0].unlike_prompts == (("maths",), ("web",))
    assert [cause in alarm.message for alarm in results.alarms if alarm.kind == "other_prompts"] == [True]


@pytest.mark.parametrize(
    ("prompt", "unlike"),
    [
        (lambda arm, seed, stage: arm, True),
        (lambda arm, seed, stage: (arm, seed) == ("web", 2), True),
        (lambda arm, seed, stage: stage, False),
        (lambda arm, seed, stage: stage == "base" and arm, False),  # That stage is not compared.
        (lambda arm, seed, stage: seed, False),
        (lambda arm, seed, stage: (arm, seed), False),  # Every run draws its own five examples.
    ],
)
def test_prompts_are_compared_by_their_hashes(tmp_path, prompt, unlike):
    write(tmp_path, {"law": SUITE["law"]}, lambda arm: {"n-shot": {"law": 5}}, prompt, ("base", "sft"))
    assert bool(analyze(tmp_path, control="web", at="sft").design.evals[0].unlike_prompts) == unlike


def test_a_damaged_results_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"results_2025.* is not a results file"):
        analyze(write(tmp_path, SUITE, lambda arm: {"group_subtasks": 3}), control="web")


@pytest.mark.skipif(not find_spec("lm_eval"), reason="needs the lm-eval extra")
def test_the_subjects_are_those_of_lm_eval():
    files = (Path(find_spec("lm_eval").origin).parent / "tasks/mmlu/default").glob("mmlu_*.yaml")
    assert sorted(file.stem.removeprefix("mmlu_") for file in files) == SUBJECTS
