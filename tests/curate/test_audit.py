import json
from collections import Counter

import pytest
from support.filters import prose, prose_filter, write_labelled
from typer.testing import CliRunner

from forklab.cli.curate import app
from forklab.curate.audit import audit_filter, audit_json
from forklab.curate.inputs import Labelled
from forklab.report.audit import write_audit


def test_the_figures_match_counting_by_hand():
    cascade, documents = prose_filter()[1], prose(400, 7)
    audit = audit_filter(cascade, documents)
    outcomes = Counter((d.in_scope, cascade.reasons([d.text])[0]) for d in documents)
    assert (audit.recall.value, audit.leak.value) == (outcomes[True, None] / 200, outcomes[False, None] / 200)
    for cost in audit.stages:
        assert cost.in_scope_dropped.count == outcomes[True, cost.stage]
        assert cost.beyond_dropped.count == outcomes[False, cost.stage]
    assert audit.recall_by_characters + sum(
        cost.in_scope_characters for cost in audit.stages
    ) == pytest.approx(1)
    assert list(audit.grades) == ["K", "8", "10"]
    assert audit.grades["K"] == audit.recall
    assert audit.curve[0] == (0, 0)
    assert audit.curve == sorted(audit.curve)
    assert (
        min(abs(leak - audit.leak.value) + abs(recall - audit.recall.value) for leak, recall in audit.curve)
        < 0.02
    )
    assert all(cascade.reasons([each.text]) == [each.stage] for each in audit.lost + audit.leaked)
    assert audit.lost and audit.leaked
    assert audit.warnings == []


def test_an_unknown_rate_is_not_zero():
    figures = audit_json(audit_filter(prose_filter()[1], [Labelled("the cat ran", True)]))
    assert (figures["leak"], figures["leak_high"], figures["leak_bound"]) == (None, None, None)
    assert "leak is unknown" in figures["warnings"][0]


def test_a_corpus_unlike_the_labels_raises_a_warning():
    swapped = [Labelled(document.text, not document.in_scope) for document in prose(100, 8)]
    assert "above the limit of 10%" in audit_filter(prose_filter()[1], swapped).warnings[0]


def test_the_command_prints_json_and_warns_of_fitted_documents(tmp_path):
    labelled = write_labelled(tmp_path / "labelled.jsonl", prose(30, 0) + prose(70, 9))
    result = CliRunner().invoke(app, ["audit", str(prose_filter()[0]), str(labelled), "--json"])
    figures = json.loads(result.stdout)
    assert figures["recall_low"] < figures["recall"] == figures["in_scope_kept"] / 50 < figures["recall_high"]
    assert figures["leak"] == figures["beyond_kept"] / 50
    assert "fitted on 30 of these 100" in result.stderr


def test_the_page_shows_the_figures_and_keeps_text_as_text(tmp_path):
    documents = [*prose(60, 7), Labelled("<script>enzyme tariff isotope</script>", True, "<b>$1$")]
    audit = audit_filter(prose_filter()[1], documents[::-1])
    page = write_audit(audit, tmp_path / "out", "<i>title").read_text(encoding="utf-8")
    assert f"{audit.recall.count} of 31" in page
    assert page.count('src="data:image/svg+xml') == 2
    assert "&lt;script&gt;enzyme" in page
    assert not any(text in page for text in ("<script", "<i>title", "<b>$1$", "tables/"))
    one_sided = write_audit(audit_filter(prose_filter()[1], [Labelled("", True)]), tmp_path / "a.html", "t")
    assert "let through: unknown" in one_sided.read_text(encoding="utf-8")
