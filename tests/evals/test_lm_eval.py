"""lm-eval itself, on local copies of ARC, WinoGrande and IFEval."""

import json
import sys
from importlib import metadata
from itertools import islice

import pytest
from support.models import save_tiny
from support.studies import compute, tiny_study, write_jsonl
from support.subjects import measured, prepared

from forklab.errors import InputError, NodeError
from forklab.evals import lm_eval
from forklab.runner.api import plan

pytest.importorskip("lm_eval")

ACCURACY = "metric_list: [{metric: acc}, {metric: acc_norm}]\n"
TASKS = {
    "arc": 'output_type: multiple_choice\ndoc_to_text: "{{query}}\\nAnswer:"\ndoc_to_choice: choices\n'
    f"doc_to_target: gold\n{ACCURACY}",
    "wino": "output_type: multiple_choice\ndoc_to_text: gold\ndoc_to_choice: context_options\n"
    "doc_to_target: continuation\nmetric_list: [{metric: acc}]\n",
    "digit": """output_type: generate_until
doc_to_text: query
doc_to_target: gold
generation_kwargs: {until: [], max_gen_toks: 40}
filter_list: [{name: digit, filter: [{function: regex, regex_pattern: "([0-9])"}, {function: take_first}]}]
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
""",
    "follow": """output_type: generate_until
doc_to_text: prompt
doc_to_target: 0
generation_kwargs: {until: [], do_sample: false, max_gen_toks: 1280}
process_results: !function lm_eval.tasks.ifeval.utils.process_results
metric_list:
  - {metric: prompt_level_strict_acc, aggregation: mean, higher_is_better: true}
  - {metric: inst_level_strict_acc, aggregation: !function lm_eval.tasks.ifeval.utils.agg_inst_level_acc}
  - {metric: inst_level_loose_acc, aggregation: !function lm_eval.tasks.ifeval.utils.agg_inst_level_acc}
""",
}


def write_tasks(folder, **rows):
    (folder / "tasks").mkdir(exist_ok=True)
    for name, documents in rows.items():
        write_jsonl(folder / "tasks" / f"{name}.jsonl", documents)
        data = f"dataset_kwargs: {{data_files: {{test: tasks/{name}.jsonl}}, cache_dir: {folder / 'cache'}}}"
        head = f"task: {name}\ndataset_path: json\n{data}\ntest_split: test\n"
        (folder / "tasks" / f"{name}.yaml").write_text(head + TASKS[name])


def local(task, **settings):
    return {"kind": "lm_eval", "task": task, "files": "tasks"} | settings


def first_rows(path, count, keep=lambda row: True):
    return list(islice(filter(keep, map(json.loads, path.read_text().splitlines())), count))


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    # IFEval downloads a sentence splitter when imported, unless it finds this folder.
    (tmp_path / "nltk" / "tokenizers" / "punkt_tab").mkdir(parents=True)
    monkeypatch.setattr("nltk.data.path", [str(tmp_path / "nltk")])
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture
def sums(tmp_path):
    rows = [{"query": f"{n} + 1?", "choices": [str(n), str(n + 1)], "gold": 1} for n in range(3)]
    write_tasks(tmp_path, arc=rows)
    return rows


def test_a_group_of_arc_and_winogrande_agrees_with_choice_item_by_item(model, tmp_path, shared_data):
    rows = {
        "arc": first_rows(shared_data / "arc_challenge.jsonl", 12, lambda row: len(str(row)) < 260),
        "wino": first_rows(shared_data / "winogrande.jsonl", 12),
    }
    write_tasks(tmp_path, **rows)
    (tmp_path / "tasks" / "both.yaml").write_text("group: both\ntask: [arc, wino]\n")
    theirs = measured(local("both"), model, folder=tmp_path)
    assert theirs.baselines["acc"] == pytest.approx(3 / 8, abs=0.01)
    for name, metric in (("arc", "acc"), ("arc", "acc_norm"), ("wino", "acc")):
        ours = measured({"kind": "choice", "data": "rows"}, model, rows=rows[name]).values[metric]
        assert list(ours.values()) == [theirs.values[metric][f"{name}/{n}"] for n in range(12)]
        assert set(ours.values()) == {0, 1}
    assert [item.group for item in prepared(local("both", limit=1), tmp_path)] == ["arc", "wino"]


def test_ifeval_checks_generated_replies(model, tmp_path, shared_data):
    def asking(instruction):
        def keep(row):
            return row["instruction_id_list"] == [instruction] and len(row["prompt"]) < 200

        return first_rows(shared_data / "prompt_instructions.jsonl", 2, keep)

    # Four tokens of noise hold no forbidden word, and no title.
    write_tasks(tmp_path, follow=asking("keywords:forbidden_words") + asking("detectable_format:title"))
    settings = local("follow", metric="prompt_level_strict_acc", chat=True, max_gen_toks=4)
    measurement = measured(settings, model, folder=tmp_path)
    assert measurement.values == {
        "prompt_level_strict_acc": {"follow/0": 1, "follow/1": 1, "follow/2": 0, "follow/3": 0}
    }
    assert [reply.finished for reply in measurement.replies] == [False] * 4


@pytest.mark.parametrize(
    ("sampled", "prompt", "score"),
    [("<think>7", "", 0), ("7", "<think>", 0), ("9</think>7", "<think>", 1), ("<think>9</think>7", "", 1)],
)
def test_only_what_follows_the_reasoning_is_scored(model, tmp_path, monkeypatch, sampled, prompt, score):
    def generate(harness, context, **_):
        reply = harness.tok_encode(sampled, add_special_tokens=False)
        return context.new_tensor([[*row, *reply] for row in context.tolist()])

    monkeypatch.setattr("lm_eval.models.huggingface.HFLM._model_generate", generate)
    write_tasks(tmp_path, digit=[{"query": f"3 + 4?{prompt}", "gold": "7"}])
    measurement = measured(local("digit", metric="exact_match,digit"), model, folder=tmp_path)
    assert measurement.values == {"exact_match,digit": {"digit/0": score}}
    assert measurement.replies[0].text.endswith(sampled)


def test_ifeval_without_its_sentence_splitter_stops_before_training(tmp_path, monkeypatch, sums):
    write_tasks(tmp_path, follow=[{"key": 1, "prompt": "Hi.", "instruction_id_list": [], "kwargs": []}])
    settings = local("follow", metric="prompt_level_strict_acc")
    assert len(prepared(settings, tmp_path)) == 1
    monkeypatch.setattr("nltk.download", lambda *_, **__: False)  # As it answers without a network.
    (tmp_path / "nltk" / "tokenizers" / "punkt_tab").rmdir()
    with pytest.raises(InputError, match=r"punkt_tab.*NLTK_DATA"):
        prepared(settings, tmp_path)
    assert len(prepared(local("arc"), tmp_path)) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "arcc"}, "no task 'arcc'. Did you mean 'arc'"),
        ({"metric": "accuracy"}, "no metric 'accuracy'"),
    ],
)
def test_a_wrong_name_fails_before_training(tmp_path, sums, settings, message):
    with pytest.raises(AssertionError, match=f"evals.mine: .*{message}"):
        compute(tiny_study(tmp_path, evals={"mine": local("arc") | settings}))
    stored = plan(tmp_path / "study.json", store=tmp_path / "store").stored
    assert not any(key.startswith("stage") for key in stored)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    with pytest.raises(InputError, match="'lm-eval' extra"):
        prepared(local("arc"), tmp_path)


def test_a_data_file_outside_the_key_is_refused(tmp_path, sums):
    (tmp_path / "definitions").mkdir()
    (tmp_path / "tasks" / "arc.yaml").rename(tmp_path / "definitions" / "arc.yaml")
    with pytest.raises(InputError, match=r"arc\.jsonl\. Add it to `files`"):
        prepared(local("arc", files="definitions"), tmp_path)


def test_the_key_follows_the_documents_and_the_version(tmp_path, sums, monkeypatch):
    study = tiny_study(tmp_path, evals={"mine": local("arc")})

    def key():
        return plan(study, store=tmp_path / "store").evals.items["mine"]

    keys = [key(), key()]
    write_tasks(tmp_path, arc=sums[:2])
    keys.append(key())
    monkeypatch.setattr(metadata, "version", lambda _: "99")
    assert keys[0] == keys[1] and len({*keys, key()}) == 3


def test_documents_that_changed_are_not_scored(model, tmp_path, sums, monkeypatch):
    items = prepared(local("arc"), tmp_path)
    write_tasks(tmp_path, arc=[row | {"gold": 0} for row in sums])
    monkeypatch.setattr(lm_eval.LmEval, "prepare", lambda *_: items)
    with pytest.raises(NodeError, match="have changed"):
        measured(local("arc"), model, folder=tmp_path)


@pytest.mark.slow
def test_a_misspelt_built_in_task_gets_a_suggestion(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'hellaswag'"):
        prepared({"kind": "lm_eval", "task": "helaswag"}, tmp_path)


def test_a_document_that_does_not_fit_is_unscored_and_a_reply_gets_the_room_that_is_left(model, tmp_path):
    short = {"query": "1 + 1?", "choices": ["1", "2"], "gold": 1}
    asks = [
        {"key": 0, "prompt": "q" * n, "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
        for n in (300, 250)
    ]
    write_tasks(tmp_path, arc=[short | {"query": "q" * 300}, short], follow=asks)
    values = measured(local("arc"), model, folder=tmp_path).values["acc"]
    assert values["arc/0"] is None and values["arc/1"] in (0, 1)
    # The task asks for 1,280 tokens, and the model's context is 256.
    result = measured(local("follow", metric="prompt_level_strict_acc"), model, folder=tmp_path)
    assert [value is None for value in result.values["prompt_level_strict_acc"].values()] == [True, False]
    assert [(reply.item, reply.finished) for reply in result.replies] == [("follow/1", False)]
