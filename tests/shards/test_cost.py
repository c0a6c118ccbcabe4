"""What the plan says that filters and searches will cost, against sums made by hand."""

import shutil

import pytest
from support.corpora import prepare, write_corpus
from support.filters import prose_filter
from support.studies import one_stage_study

from forklab.planning.data_cost import describe_data_cost
from forklab.runner.api import plan
from forklab.study.spec import format_bytes

# 9B tokens are 36 GB of text, which take 4 hours at 2.5 MB a second and 2.5 hours at 4.
WINDOW = {"kind": "pretrain", "data": "corpus", "tokens": "9B", "seq_len": 100, "batch_size": 9999}
HUB = {"hub": "owner/name", "tokens": "900B", "sample": "per_seed"}
SEARCH = {"evals": {"loss": {"kind": "loss", "data": "web"}}}


@pytest.fixture
def shown(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def lines(source, stage=WINDOW, **changes):
        study = one_stage_study(tmp_path, stage, data={"corpus": source}, **changes)
        return list(describe_data_cost(plan(study, store=tmp_path / "store")))

    return lines


def test_a_search_covers_each_seeds_sample(shown):
    assert len(shown(HUB)) == 1
    assert shown(HUB, **SEARCH)[1:] == [
        "Decontamination: about 36 GB of text to search, or 2 CPU-hours at 4 MB a second."
    ]
    assert "144 GB of text to search, or 10 CPU-hours" in shown(HUB, seeds=[0, 1, 2, 3], **SEARCH)[1]
    assert "36 GB" in shown(HUB | {"sample": "once"}, seeds=[0, 1, 2, 3], **SEARCH)[1]


def test_a_filter_costs_between_the_budget_and_the_source_and_a_search_does_not_run_it(shown):
    source = HUB | {"filter": "not-fitted-yet"}
    assert shown(source)[1:] == [
        "Filtering corpus in 1 pass: 4 CPU-hours at 2.5 MB a second if it keeps everything, "
        "and 400 CPU-hours if it must read the whole source."
    ]
    assert shown(source, **SEARCH)[1] == shown(source)[1]
    assert shown(source | {"tokens": None})[1].endswith("and more by as much as it drops.")


def test_what_is_not_counted_is_named(shown, tmp_path):
    shutil.copytree(prose_filter()[0], tmp_path / "k5")
    assert "encoder" not in shown(HUB | {"filter": "k5"})[1]
    (tmp_path / "k5" / "encoder").mkdir()
    assert "Its encoder is far slower, and is not counted." in shown(HUB | {"filter": "k5"})[1]
    fitted = HUB | {"filter": {"labelled": "web", "embeddings": "a/encoder"}}
    assert "Its encoder is far slower, and is not counted." in shown(fitted)[1]
    chats = {"stages": {"sft": {"kind": "sft", "data": "asked", "steps": 1, "max_len": 99}}}
    study = one_stage_study(tmp_path, WINDOW, data={"corpus": HUB, "asked": {"hub": "a/b"}}, **SEARCH | chats)
    *_, last = describe_data_cost(plan(study, store=tmp_path / "store"))
    assert last == "Not counted, being of unknown size: asked."


def test_a_search_of_stored_data_is_costed_alone_and_a_stored_search_is_not(shown, tmp_path):
    source, stage = {"path": write_corpus(tmp_path / "corpus", 2, 30)}, WINDOW | {"tokens": 100}
    size = sum(file.stat().st_size for file in (tmp_path / "corpus").iterdir())
    shown(source, stage)
    prepare(tmp_path / "study.json")
    (line,) = shown(source, stage, **SEARCH)
    assert line.startswith(f"Decontamination: about {format_bytes(size // 4 * 4)} of text")
    prepare(tmp_path / "study.json")
    assert shown(source, stage, **SEARCH) == []
