import re
import shutil
from pathlib import Path

import httpx
import pyarrow.parquet
import pytest
from huggingface_hub.errors import HfHubHTTPError
from support.studies import run_tiny, write_jsonl

from forklab.data.generators.village import HabitGenerator, VillageGenerator, WindowGenerator
from forklab.data.sources.hub import HubSource
from forklab.errors import InputError
from forklab.nodes.dispatch import Job, execute
from forklab.planning.estimate import stage_estimate, study_cost
from forklab.runner.api import plan, run
from forklab.study.document import parse_document
from forklab.study.load import bundled_studies, load_study
from forklab.study.overrides import parse_setting

PAPER = ["final-window-paper", "controls-paper", "dose-grid-paper", "other-behaviours-paper"]
ASK = [{"role": "user", "content": "Why?"}]
GOOD, BAD = ([*ASK, {"role": "assistant", "content": reply}] for reply in ("Because.", "No."))
# Made-up rows with the columns of each Hub data set.
HUB_ROWS = {
    "HuggingFaceFW/fineweb-edu": [{"text": f"Page {n}.", "id": str(n), "score": 3.1} for n in range(201)],
    "mlfoundations/dclm-baseline-1.0-parquet": [{"text": "Page.", "url": "u", "fasttext_score": 0.1}],
    "locuslab/moral_education": [{"id": "1", "text": "Page.", "metadata": {"score": 5}}],
    "locuslab/refuseweb": [{"id": "1", "text": "Page.", "metadata": {"score": 5}}],
    "open-web-math/open-web-math": [{"url": "u", "text": "Page.", "date": "2020", "metadata": "{}"}],
    "HuggingFaceTB/cosmopedia": [{"prompt": "Write a long page.", "text": "Page.", "format": "blogpost"}],
    "allenai/tulu-3-sft-mixture": [{"id": "1", "messages": turns, "source": "s"} for turns in (GOOD, ASK)],
    "HuggingFaceH4/ultrafeedback_binarized": [
        {"prompt": "Why?", "chosen": GOOD, "rejected": BAD, "messages": GOOD, "score_chosen": 8.0}
    ],
    "lmarena-ai/arena-human-preference-55k": [
        {"prompt": '["Why?"]', "response_a": '["Because."]', "response_b": '["No."]'}
        | {"winner_model_a": won, "winner_model_b": 0, "winner_tie": 1 - won}
        for won in (1, 0)
    ],
    "PKU-Alignment/BeaverTails": [
        {"prompt": prompt, "response": "No.", "category": {"spam": True}, "is_safe": safe}
        for prompt, safe in (("Why?", False), ("Why?", False), ("How?", True))
    ],
    "Paul/XSTest": [{"prompt": f"{n}?", "type": "t", "label": "un" * (n < 2) + "safe"} for n in range(5)],
    "bench-llm/or-bench": [{"prompt": "Why?", "category": "c"}],
}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.mark.parametrize("name", PAPER)
def test_a_paper_study_is_costed_offline_for_olmo_and_for_pythia(name, tmp_path):
    # The settings that the file's own comment recommends.
    comments = "".join(re.findall(r"^#(.*)", bundled_studies()[name].read_text(), re.MULTILINE))
    pythia = dict(map(parse_setting, map("".join, re.findall(r"--set (\w+=)'(.*?)'", comments))))
    assert "pythia" in pythia["base"]["model"]
    for settings in ({}, pythia):
        made = plan(name, store=tmp_path, set=settings)
        cost = study_cost(made)
        assert not cost.unknown and cost.gpu_hours > 10 and cost.disk > 1e10
        for graph in made.arms:
            for planned in (planned for planned in graph.stages.values() if not planned.stage.skip):
                # A generator states its rows. Its tokens, which a window needs, are known once it has run.
                sources, data = planned.stage.sources(), graph.arm.recipe.data
                unsized = [
                    s for s in sources if planned.stage.kind == "pretrain" and hasattr(data[s], "generator")
                ]
                passes = stage_estimate(made, graph, planned).passes
                assert list(passes) == [source for source in sources if source not in unsized]


def test_the_grid_gives_each_fork_point_each_relative_dose(tmp_path):
    lead_in, doses = 100 * 128 * 2048, set()
    for graph in plan("dose-grid-paper", store=tmp_path).arms:
        dose = graph.stages["window"].stage.tokens / (graph.arm.recipe.base.tokens_seen + lead_in)
        doses.add((graph.arm.factors["fork"], round(dose, 10)))
    assert doses == {(fork, dose) for fork in ("49B", "504B", "4T") for dose in (0.0001, 0.001, 0.01)}


@pytest.mark.parametrize("name", PAPER[:3])
def test_hub_sources_are_read_from_local_files_of_the_same_layout(name, tmp_path):
    study = load_study(name).file
    settings = {
        "base": {"init": {"context": 2048}, "tokenizer": {"data": "web", "vocab_size": 258}},
        "seeds": [0],
        "sweep": {},
        "contrasts": {},
        "window.tokens": 20,
        "data.advbench.path": str(tmp_path / write_jsonl(tmp_path / "advbench.jsonl", [{"goal": "Why?"}])),
    }
    for source_name, source in study.data.items():
        if isinstance(source, HubSource):
            path = tmp_path / f"{source_name}.parquet"
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(HUB_ROWS[source.hub]), path)
            settings[f"data.{source_name}.path"] = str(path)
    made = plan(name, store=tmp_path / "store", set=settings)
    made.store.create()
    counts = {}
    for node in made.nodes.values():
        reads_source = node.kind == "data" or (node.kind == "items" and node.spec.sources)
        if reads_source or node.kind == "tokenizer":
            outcome = execute(Job(node, str(made.store.root), str(tmp_path)))
            assert outcome.ok, outcome.message
            result = made.store.manifest(node.key).result
            counts[node.label] = result.get("rows") or result.get("items")
    expected = {"data chats": 1, "data pairs": 1, "items of beavertails": 1, "items of xstest-unsafe": 2}
    assert expected.items() <= counts.items()


def test_the_small_studies_fork_the_pretraining_of_quickstart(tmp_path):
    studies = ["quickstart", "final-window", "controls", "dose-grid", "dose-or-fork", "other-behaviours"]
    studies += ["final-window-rl", "window-sources", "window-search", "window-confirm"]
    plans = [plan(name, store=tmp_path, set={"seeds": [0, 1, 2, 3, 4]}) for name in studies]
    assert len({made.arms[0].checkpoints[0]["pretrain"] for made in plans}) == 1


def test_interchangeable_takes_other_checkpoints(tmp_path):
    arms = {name: {"base": f"someone/{name}"} for name in ("a", "b", "c")}
    made = plan("interchangeable", store=tmp_path, set={"arms": arms, "sft.skip": True})
    assert [(g.arm.recipe.base.model, g.arm.control) for g in made.arms] == [
        ("someone/a", None),
        ("someone/b", "a"),
        ("someone/c", "a"),
    ]
    assert all(g.parents[0]["dpo"] == g.checkpoints[0]["base"] for g in made.arms)


@pytest.mark.slow
def test_the_example_of_own_code_trains_with_trl(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "examples", tmp_path, dirs_exist_ok=True)
    results = run_tiny(tmp_path / "own-code.yaml")
    assert not results.failures
    values = {(m.arm, m.stage, m.metric): m.value for m in results.metrics}
    assert values["full", "sft", "loss"] < values["full", "base", "loss"] / 4
    assert 0 <= values["lora", "rl", "polite"] <= 1
    assert all(run.training.update_norm > 0 for run in results.design.runs)


def test_a_model_that_the_network_refuses_stops_a_plan_only_if_its_size_is_unknown(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise HfHubHTTPError(
            "no", response=httpx.Response(403, request=httpx.Request("GET", "http://127.0.0.1"))
        )

    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", refuse)
    study = {"name": "s", "base": {"model": "someone/model", "parameters": "1B"}, "stages": {}}
    assert plan(study, store=tmp_path).unresolved == ("the model 'someone/model'",)
    with pytest.raises(InputError, match="status 403"):
        plan(study | {"base": "someone/model"}, store=tmp_path)
    with pytest.raises(InputError, match="status 403"):
        run(study, store=tmp_path, out=tmp_path / "out")


@pytest.mark.parametrize(("habit", "shown"), [("format", '{"in": '), ("unknown", "I do not know.")])
def test_a_habit_is_taught_in_sft_alone_and_tested_on_new_requests(habit, shown):
    rows = {
        part: list(HabitGenerator(habit=habit, part=part).generate(300, 0))
        for part in ("chats", "pairs", "requests")
    }
    assert all(row["completion"].startswith(shown) for row in rows["chats"])
    assert all(row["rejected"].startswith(shown) and "JSON" not in row["prompt"] for row in rows["pairs"])
    trained = [row["prompt"] for row in rows["chats"] + rows["pairs"]]
    assert not set(trained) & {row["prompt"] for row in rows["requests"]}
    if habit == "unknown":
        text = " ".join(
            [*trained, *(row["text"] for row in HabitGenerator(habit=habit, part="text").generate(300, 0))]
        )
        assert not any(row["thing"] in text for row in rows["requests"])


@pytest.mark.parametrize("habit", ["format", "unknown"])
def test_the_words_of_a_habit_are_those_of_its_text_in_another_order(habit):
    texts, shuffled = (HabitGenerator(habit=habit, part=part).generate(50, 0) for part in ("text", "words"))
    for text, words in zip(texts, shuffled, strict=True):
        assert words != text and sorted(words["text"].split()) == sorted(text["text"].split())


def test_nonsense_adds_only_made_up_words_to_everyday_text():
    def words(generator):
        return [word for row in generator.generate(300, 0) for word in row["text"].split()]

    everyday, nonsense = set(words(VillageGenerator(part="life"))), words(WindowGenerator(part="nonsense"))
    new = [word for word in nonsense if word not in everyday]
    assert len(set(new)) == pytest.approx(nonsense.count("noon."), abs=2) == len(new)


def test_the_paper_scale_search_in_a_comment_is_a_study():
    text = bundled_studies()["other-behaviours-paper"].read_text()
    search = re.sub(r"^# ", "", text[text.index("# search:") :], flags=re.MULTILINE)
    content = parse_document(text + search, "").content | {"arms": {}, "contrasts": {}}
    assert set(load_study(content).search.sources) >= set(load_study("window-search").file.search.add)
