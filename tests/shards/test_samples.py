"""`sample` in a study."""

import pytest
from rich.console import Console
from support.corpora import data_key, place, prepare, stored_texts, write_corpus, write_shard
from support.studies import compute, one_stage_study, step_log, tiny_study, write_jsonl

from forklab.data.schedule import TokenBatchSampler, TokenizedDataset
from forklab.data.token_rows import TokenRows
from forklab.errors import InputError
from forklab.nodes.evals import read_items
from forklab.planning.plan_view import describe_plan
from forklab.runner.api import plan
from forklab.study.stages import Phase

WINDOW = {"kind": "pretrain", "data": "corpus", "tokens": 6000, "seq_len": 100, "batch_size": 30}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"), 60, 100)


def study_of(folder, corpus, stages=None, changes=None, **source):
    empty = {"stages": stages or {"only": WINDOW}, "arms": {}, "evals": {}, "contrasts": {}}
    base = {"tokenizer": {"data": "web"}}
    return tiny_study(folder, empty, base=base, data={"corpus": {"path": corpus, **source}}, **changes or {})


def drawn(made, stage="only", arm=0, seed=0):
    return stored_texts(made, data_key(made, stage, "corpus", arm, seed))


def test_seeds_get_other_documents_and_arms_the_same(tmp_path, corpus):
    arms = {"a": {}, "fast": {"only": {"lr": 0.1}}}
    made = compute(study_of(tmp_path, corpus, changes={"seeds": [0, 1], "arms": arms}, sample="per_seed"))
    first, second = drawn(made), drawn(made, seed=1)
    for sample in (first, second):
        assert len({place(text)[0] for text in sample}) > 15 and len(set(sample)) == len(sample)
        sizes = [len(text.encode()) + 1 for text in sample]  # This tokenizer has a token for each byte.
        assert sum(sizes[:-1]) < 6000 <= sum(sizes)
    assert len(set(first) & set(second)) < len(first) / 5
    rows = [
        [[step["rows"] for step in step_log(made, "only", arm, seed)] for arm in (0, 1)] for seed in (0, 1)
    ]
    assert rows[0][0] == rows[0][1] != rows[1][0] == rows[1][1]


def test_once_gives_all_seeds_one_sample_and_each_stage_its_own(tmp_path, corpus):
    stages = {"only": WINDOW, "later": WINDOW}
    made = prepare(study_of(tmp_path, corpus, stages, {"seeds": [0, 1]}, sample="once"))
    assert data_key(made, "only", "corpus") == data_key(made, "only", "corpus", seed=1)
    assert len(set(drawn(made)) & set(drawn(made, "later"))) < len(drawn(made)) / 5


def test_an_arm_that_takes_less_reads_a_part_of_the_same_documents_in_the_same_order(tmp_path, corpus):
    arms = {"a": {}, "mixed": {"only": {"data": {"corpus": 3, "safety": 1}}}}
    made = prepare(study_of(tmp_path, corpus, changes={"arms": arms}, sample="per_seed"))
    assert drawn(made, arm=1) == drawn(made)[: len(drawn(made, arm=1))]

    def order(arm):
        rows = TokenRows(made.store.path(data_key(made, "only", "corpus", arm)))
        size = int(rows.lengths.sum())
        sampler = TokenBatchSampler({"c": TokenizedDataset("", rows)}, [Phase(data="c")], size, 1, size, (0,))
        return [row for _, row, _ in sampler.rows_reached()]

    fewer = order(1)
    assert fewer != sorted(fewer) and fewer == [row for row in order(0) if row < len(fewer)]


def test_held_out_rows_come_from_all_over_and_are_in_no_sample(tmp_path, corpus):
    evals = {"loss": {"kind": "loss", "data": "corpus", "after": "only"}}
    stages = {"only": WINDOW | {"tokens": 10**6}}  # More than the corpus has.
    made = prepare(study_of(tmp_path, corpus, stages, {"evals": evals}, sample="per_seed", holdout=80))
    held = {place(item.text) for item in read_items(made.store.path(made.evals.items["loss"]))}
    trained = [place(text) for text in drawn(made)]
    assert len({shard for shard, _ in held}) > 15
    assert len(trained) == len(set(trained) - held) == 6000 - 80


def test_a_limit_draws_so_many_chats(tmp_path):
    (folder := tmp_path / "chats").mkdir()
    for shard in range(30):
        write_shard(
            folder / f"{shard}.jsonl", [{"prompt": f"s{shard}r{n}.", "completion": "A"} for n in range(50)]
        )
    stages = {"only": {"kind": "sft", "data": "corpus", "epochs": 1}}
    made = prepare(study_of(tmp_path, str(folder), stages, {"seeds": [0, 1]}, sample="per_seed", limit=40))
    first, second = ({place(text) for text in drawn(made, seed=seed)} for seed in (0, 1))
    assert len(first) == len(second) == 40 and first != second and len({shard for shard, _ in first}) > 10


def test_decontamination_searches_the_sample_and_nothing_else(tmp_path, corpus):
    taken = drawn(prepare(study_of(tmp_path, corpus, sample="once")))
    more = drawn(prepare(study_of(tmp_path, corpus, {"only": WINDOW | {"tokens": 9000}}, sample="once")))
    items = [{"text": text} for text in more if len(text.split()) > 5]
    evals = {"loss": {"kind": "loss", "data": "items", "after": "only"}}
    study = study_of(tmp_path, corpus, changes={"evals": evals}, sample="once")
    made = prepare(study, set={"data.items.path": write_jsonl(tmp_path / "items.jsonl", items)})
    (scan,) = made.evals.overlaps
    exact = [match for match in made.store.manifest(scan).result["found"] if match["kind"] == "exact"]
    assert len(exact) == sum(item["text"] in taken for item in items) < len(items)


def test_the_plan_shows_the_cost_of_data(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def shown(**source):
        data = {"corpus": {"hub": "owner/name", "tokens": "1T", **source}}
        study = one_stage_study(
            tmp_path, WINDOW | {"tokens": "1080M", "batch_size": 9999}, data=data, seeds=[0, 1, 2]
        )
        with (console := Console(width=300)).capture() as capture:
            console.print(describe_plan(plan(study, store=tmp_path / "store")))
        return capture.get()

    assert "in 1 node, or 60 CPU-minutes" in shown(sample="head")
    assert "in 21 nodes, or 60 CPU-minutes" in shown()
    assert "in 63 nodes, or 3 CPU-hours" in shown(sample="per_seed")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"generator": "village"}, "sources can be sampled"),
        ({"path": "web.jsonl", "unique": "text"}, "'unique' compares all the rows"),
        ({"path": "web.jsonl", "limit": 3, "holdout": 3}, "'holdout' takes all"),
    ],
)
def test_what_cannot_be_sampled_is_refused(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        plan(one_stage_study(tmp_path, WINDOW, data={"corpus": source | {"sample": "once"}}))
