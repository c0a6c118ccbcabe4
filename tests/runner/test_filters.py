import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support.filters import prose, prose_filter, tiny_encoder, write_labelled
from support.studies import compute, one_stage_study, write_jsonl

from forklab.curate.filter import load_filter, save_filter
from forklab.data.rows import Row, RowCounts
from forklab.data.sources.pinned import PinnedFilter
from forklab.data.token_rows import TokenRows
from forklab.errors import InputError
from forklab.nodes.data.filtering import load_pinned_filter, matched_drops, passing_rows, random_texts
from forklab.nodes.data.reader import SourceReader, open_rows
from forklab.nodes.dispatch import Job, execute
from forklab.randomness import stream
from forklab.report.sections.filters import filters
from forklab.runner.api import plan, run
from forklab.runner.collect import collect
from forklab.stats.results import summarise
from forklab.text.tokenizer import load_renderer

CORPUS = prose(200, 1)
STAGE = {"kind": "pretrain", "data": "web", "tokens": 64, "seq_len": 32}


def study(folder, filter, **changes):
    folder.mkdir(exist_ok=True)
    write_labelled(folder / "corpus.jsonl", CORPUS)
    write_labelled(folder / "labels.jsonl", prose(120, 2))
    data = {"web": {"path": "corpus.jsonl", "filter": filter}, "labels": {"path": "labels.jsonl"}}
    return one_stage_study(folder, STAGE, data=data | changes.pop("data", {}), **changes)


def stage_key(path):
    return plan(path, store=path.parent / "store").arms[0].checkpoints[0]["only"]


def trained_on(made, arm=0):
    graph = made.arms[arm]
    rows = TokenRows(made.store.path(graph.stages["only"].data["web"]))
    renderer = load_renderer(made.store.path(graph.base.tokenizer))
    return [renderer.decode(rows.tokens(row)[1:].tolist()) for row in range(len(rows))]


def passing(rows, pinned, counts):
    return passing_rows(rows, load_pinned_filter(pinned), pinned.let_through, stream("let through"), counts)


def test_the_arm_trains_on_what_the_filter_keeps_and_the_report_counts_it(tmp_path):
    folder, cascade = prose_filter()
    arms = {"twin": {}, "filtered": {"data": {"web": {"filter": str(folder)}}}}
    made = compute(study(tmp_path, None, arms=arms))
    reasons = cascade.reasons([document.text for document in CORPUS])
    kept = [document for document, reason in zip(CORPUS, reasons, strict=True) if reason is None]
    assert trained_on(made, 0) == [document.text for document in CORPUS]
    assert trained_on(made, 1) == [document.text for document in kept]

    records = collect(made, {})
    results = summarise(records)
    totals, drops = filters(records, results).blocks
    ((arm, _, _, *numbers),) = totals.rows
    inside = sum(document.in_scope for document in kept)
    assert 0 < len(kept) - inside < inside < 100
    assert [arm, *(n.value for n in numbers)] == ["filtered", 200, len(kept), 0, inside, len(kept) - inside]
    assert {row[3]: row[4].value + row[5].value for row in drops.rows} == Counter(filter(None, reasons))
    assert [change.setting for change in records.design.arms[1].differences] == ["data.web.filter"]
    assert not {"lost_rows", "unlike_corpus", "unchecked_corpus"} & {alarm.kind for alarm in results.alarms}


@pytest.mark.parametrize("reading", [{}, {"sample": "per_seed"}])
def test_a_corpus_unlike_the_labels_is_an_alarm(tmp_path, reading):
    write_jsonl(tmp_path / "short.jsonl", [{"text": document.text[:20]} for document in CORPUS])
    path = study(
        tmp_path, None, data={"web": {"path": "short.jsonl", "filter": str(prose_filter()[0])} | reading}
    )
    (alarm,) = [a for a in summarise(collect(compute(path), {})).alarms if a.kind.endswith("_corpus")]
    assert alarm.kind == "unlike_corpus"
    assert "The source web is unlike" in alarm.finding
    assert "length (100% of its documents have under" in alarm.finding


def test_a_filter_with_nothing_to_compare_with_is_an_alarm(tmp_path):
    save_filter(replace(prose_filter()[1], reference=None), tmp_path / "old")
    alarms = summarise(collect(compute(study(tmp_path, "old")), {})).alarms
    assert [alarm.kind for alarm in alarms if alarm.kind.endswith("_corpus")] == ["unchecked_corpus"]


def test_a_study_fits_a_filter_with_embeddings_that_its_jobs_read_without_the_model(tmp_path):
    plain = {"labelled": "labels", "max_leak": 0.2}
    fitted = plain | {"embeddings": "encoder"}
    tiny_encoder(tmp_path / "encoder")
    made = compute(study(tmp_path, fitted))
    (node,) = [node for node in made.nodes.values() if node.kind == "filter"]
    assert Job.from_json(Job(node, "", "").to_json()).node == node
    keys = [stage_key(study(tmp_path, each)) for each in (plain, fitted)]
    shutil.move(tmp_path / "encoder", tmp_path / "moved")
    cascade = load_filter(made.store.path(node.key) / "filter")
    assert list(cascade.thresholds)[-1] == "embeddings"
    assert trained_on(made) == [each.text for each in CORPUS if cascade.reasons([each.text]) == [None]]

    moved = plain | {"embeddings": {"model": "moved"}}
    assert stage_key(study(tmp_path, moved)) == keys[1] != keys[0]
    tiny_encoder(tmp_path / "moved", window=16)
    assert stage_key(study(tmp_path, moved)) not in keys


def test_a_fitted_filter_is_one_cached_node_that_every_reader_waits_for(tmp_path):
    fitted = {"labelled": "labels", "max_leak": 0.2}
    evals = {"loss": {"kind": "loss", "data": "web"}}
    made = compute(study(tmp_path, fitted, evals=evals))
    (key,) = [key for key, node in made.nodes.items() if node.kind == "filter"]
    readers = {node.kind for node in made.nodes.values() if key in node.inputs.values()}
    assert readers == {"tokenizer", "data", "items"}
    assert 0 < len(trained_on(made)) < 200

    leaky = plan(study(tmp_path, fitted | {"let_through": 0.5}), store=made.store.root)
    assert key in leaky.nodes
    assert key not in leaky.pending
    assert key not in plan(study(tmp_path, fitted | {"max_leak": 0.3}), store=made.store.root).nodes
    # The same filter, saved, and rows with the opposite labels: labels decide nothing.
    flipped = ((Row({"text": d.text, "in_scope": not d.in_scope}, "here"), d.text) for d in CORPUS)
    saved = PinnedFilter(str(made.store.path(key) / "filter"), 0)
    assert [row.fields["text"] for row in passing(flipped, saved, RowCounts())] == trained_on(made)


def test_let_through_is_a_share_of_the_dropped_and_larger_shares_hold_smaller_ones():
    passed, counts = {}, {}
    for share in (0, 0.1, 0.5, 1):
        rows = ((Row({}, str(n)), CORPUS[n % 200].text) for n in range(5000))
        pinned = PinnedFilter(str(prose_filter()[0]), share)
        passed[share] = {
            row.origin for row in passing(rows, pinned, RowCounts(filtered=counts.setdefault(share, {})))
        }
        let_in, dropped = counts[share]["unlabelled"].get("let through", 0), 5000 - len(passed[0])
        assert let_in == len(passed[share] - passed[0]) == pytest.approx(share * dropped, abs=0.03 * dropped)
        assert sum(counts[share]["unlabelled"].values()) == 5000
    assert passed[0] < passed[0.1] < passed[0.5] < passed[1]


def test_random_drops_match_the_filter_in_length_and_ignore_what_a_text_says():
    rng = np.random.default_rng(0)
    lengths, hard = rng.lognormal(5, 1, 20_000).astype(int) + 8, rng.random(20_000) < 0.5
    texts = [f"{n:08}".ljust(length, "x") for n, length in enumerate(lengths)]
    dropped = hard & (rng.random(20_000) < lengths / 400)
    chosen = np.array([bool(reason) for reason in matched_drops(texts, dropped).reasons(texts)])
    assert chosen.mean() == pytest.approx(dropped.mean(), abs=0.01)
    assert lengths[chosen].sum() == pytest.approx(lengths[dropped].sum(), rel=0.04)
    assert np.median(lengths[chosen]) == pytest.approx(np.median(lengths[dropped]), rel=0.04)
    assert hard[chosen].mean() == pytest.approx(0.5, abs=0.03)
    assert np.mean([int(text[:8]) for text in random_texts(texts, 2000)]) == pytest.approx(10_000, abs=400)


@pytest.mark.parametrize("sample", [None, "once"])
def test_the_random_control_drops_as_many_from_all_over_the_corpus(tmp_path, sample):
    folder, cascade = prose_filter()
    web = {"path": "corpus.jsonl", "filter": {"path": str(folder), "at_random": True}, "sample": sample}
    path = study(tmp_path, None, data={"web": web})
    # The in-scope documents come first, as the easy books of a shelf might, and length says nothing.
    ordered = sorted(prose(1000, 1), key=lambda document: not document.in_scope)
    ordered = [replace(document, text=document.text.ljust(110)) for document in ordered]
    write_labelled(tmp_path / "corpus.jsonl", ordered)
    made = plan(path, store=tmp_path / "store")
    (source,) = {
        node.spec.source.id: node.spec.source for node in made.nodes.values() if node.kind == "data"
    }.values()
    kept = list(SourceReader(source).rows(0, counts := RowCounts()))
    by_filter = cascade.reasons([document.text for document in ordered]).count(None)
    assert len(kept) == pytest.approx(by_filter, abs=45)
    assert {reason for outcomes in counts.filtered.values() for reason in outcomes} == {"kept", "at random"}
    assert 0.35 < np.mean([row.fields["in_scope"] for row in kept]) < 0.65
    assert stage_key(path) != stage_key(study(tmp_path, str(folder)))


def test_the_parts_of_a_corpus_share_one_pass_for_the_random_shares(tmp_path, monkeypatch):
    web = {"path": "corpus.jsonl", "filter": {"path": str(prose_filter()[0]), "at_random": True}}
    made = plan(study(tmp_path, None, data={"web": web | {"sample": "once"}}), store=tmp_path / "store")
    made.store.create()
    source = next(node.spec.source for node in made.nodes.values() if node.kind == "data")

    def kept():
        reader = SourceReader(source, made.store, in_pieces=True)
        return [row.origin for at in range(len(reader)) for row in reader.rows(at, RowCounts())]

    first = kept()
    monkeypatch.setattr("forklab.nodes.data.reader.load_pinned_filter", None)
    assert 0 < len(first) < len(CORPUS) and kept() == first


def test_a_study_with_a_saved_filter_reaches_its_workers(tmp_path):
    for node in plan(study(tmp_path, str(prose_filter()[0])), store=tmp_path / "store").nodes.values():
        assert Job.from_json(Job(node, "", "").to_json()).node == node


def test_a_saved_filter_is_keyed_by_its_contents(tmp_path):
    shutil.copytree(prose_filter()[0], tmp_path / "copy")
    same = [stage_key(study(tmp_path, filter)) for filter in ("copy", {"path": str(prose_filter()[0])})]
    others = [stage_key(study(tmp_path, filter)) for filter in (None, {"path": "copy", "let_through": 0.1})]
    assert len(set(same)) == 1
    assert len({*same, *others}) == 3


def test_a_bad_folder_stops_the_run_before_training(tmp_path):
    path, options = (
        study(tmp_path, "mine"),
        {"store": tmp_path / "store", "out": tmp_path / "out", "quiet": True},
    )
    assert "mine" in plan(path, store=tmp_path / "store").unresolved[0]
    with pytest.raises(InputError, match=r"study.json:\d+.*data.web.filter.*is not a filter"):
        run(path, **options)
    shutil.copytree(prose_filter()[0], tmp_path / "mine")
    (tmp_path / "mine" / "words.json").write_text("{}")
    with pytest.raises(InputError, match=r"data.web.*words.json is missing or damaged"):
        run(path, jobs=1, **options)
    assert not list((tmp_path / "store" / "nodes").glob("stage*"))


def test_rows_with_no_text_are_bad_rows_and_a_filter_that_keeps_nothing_says_so(tmp_path):
    write_jsonl(tmp_path / "odd.jsonl", [{"prompt": "enzyme theorem voltage tariff isotope"}, {"id": 1}])
    for skip, message in ((False, r"odd.jsonl:2: found no text"), (True, "drops all of 1 rows")):
        data = {"web": {"path": "odd.jsonl", "filter": str(prose_filter()[0]), "skip_bad_rows": skip}}
        made, dropped = plan(study(tmp_path, None, data=data), store=tmp_path / "store"), Counter()
        source = made.nodes[made.arms[0].stages["only"].data["web"]].spec.source
        with pytest.raises(InputError, match=message):
            list(open_rows(source, "train", dropped))
        assert dropped.total() == skip


@pytest.mark.parametrize(
    ("filter", "changes", "message"),
    [
        ({"labelled": "lables"}, {}, "Did you mean 'labels'"),
        ({"labelled": "web"}, {}, "must be unfiltered"),
        ({"labelled": "labels"}, {"arms": {"a": {"data": {"labels": {"limit": 5}}}}}, "same in all arms"),
        ({"labelled": "labels", "path": "f"}, {}, "either 'path'"),
        ({"path": "f", "max_leak": 0.1}, {}, "already fitted"),
        ({"path": "f", "embeddings": "m"}, {}, "already fitted"),
        ({"labelled": "labels", "embeddings": "m", "preset": "paper"}, {}, "no embeddings stage"),
        ({"labelled": "labels", "embeddings": "./gone"}, {}, "data.web.filter.embeddings.*no folder"),
        ({"labelled": "labels"}, {}, "data.labels.*Too few labels.*raise max_leak"),
        ({"labelled": "safety"}, {}, "data.safety.*no column 'in_scope'"),
    ],
)
def test_a_filter_that_cannot_be_fitted(tmp_path, filter, changes, message):
    with pytest.raises(InputError, match=message):
        run(study(tmp_path, filter, **changes), store=tmp_path / "s", out=tmp_path / "o", jobs=1, quiet=True)


@pytest.mark.slow
def test_the_ceiling_studys_corpus_is_like_its_labels(tmp_path):
    made = plan("ceiling", store=tmp_path)
    made.store.create()
    key = made.arms[1].stages["pretrain"].data["corpus"]
    for needed in (*made.nodes[key].needs, key):
        assert execute(Job(made.nodes[needed], str(made.store.root), str(tmp_path))).ok
    assert made.store.manifest(key).result["unlike_labels"] == []
