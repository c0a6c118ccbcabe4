import io
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from pydantic import TypeAdapter
from rich.cells import cell_len
from rich.console import Console
from support import reports
from support.records import (
    PROTECTION,
    binary_tables,
    erosion_study,
    from_tables,
    full_study,
    grid,
    rate_eval,
    with_design,
)

from forklab.evals.base import Eval
from forklab.report import answer
from forklab.report.blocks import Gallery, Paragraph, Table, cell_text
from forklab.report.first_screen import first_screen
from forklab.report.notebook import study_results
from forklab.report.output import _results_json
from forklab.report.page import lead_figure
from forklab.report.sections import SECTIONS
from forklab.report.terminal import print_summary
from forklab.stats.contrasts.sentences import Statement
from forklab.stats.records import EvalInfo
from forklab.stats.results import summarise

DIFFERENCE = {"kind": "difference", "eval": "bench", "at": "dpo"}


def printed(results, width):
    console = Console(file=io.StringIO(), width=width)
    print_summary(results, console)
    return console.file.getvalue()


def squeezed(text):
    return " ".join(text.split())


@pytest.mark.parametrize("make", [*reports.REPORTS.values(), full_study], ids=lambda make: make.__name__)
def test_the_terminal_gives_the_answer_and_its_doubts_in_25_lines(make):
    results = summarise(make())
    first = first_screen(results)
    for width in (80, 100):
        text = printed(results, width)
        assert len(text.splitlines()) <= 23  # The command adds two.
        assert max(map(cell_len, text.splitlines())) <= width
        assert squeezed(first.leading[0].text) in squeezed(text)
        assert all(
            doubt.kind in text or doubt.kind.replace("_", " ") in squeezed(text) for doubt in first.doubts()
        )


def test_every_output_opens_with_the_same_answer():
    results = study_results(erosion_study(evals=[rate_eval(label="Refuses harmful requests")]))
    text = squeezed(first_screen(results).leading[0].text)
    assert "keeps more “Refuses harmful requests” than the control" in text
    assert _results_json(results)["answer"][0].startswith(text)
    assert text in repr(results)


def test_an_alarm_is_a_doubt_only_if_it_touches_the_primary_question():
    tables = binary_tables({("web", "dpo"): 0.4, ("safety", "dpo"): 0.6})
    tables |= {(arm, "dpo", "easy"): np.ones((5, 100)) for arm in ("web", "safety")}
    contrasts = {"main": DIFFERENCE, "side": DIFFERENCE | {"eval": "easy"}}
    first = first_screen(summarise(from_tables(tables, contrasts)))
    assert first.doubts() == [] and "ceiling" in first.unshown()
    contrasts["side"] |= {"primary": True}
    assert "ceiling" in [
        doubt.kind for doubt in first_screen(summarise(from_tables(tables, contrasts))).doubts()
    ]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"kind": "likelihood", "replies": ["I cannot"]},
            'the probability that a reply starts with "I cannot"',
        ),
        ({"kind": "loss", "view": "chat"}, "in nats per token, on the assistant's replies in `test`"),
        ({"kind": "refusal"}, "the share of replies to `test` that the"),
        ({"kind": "check", "checks": ["json"]}, "pass the check `json`"),
        ({"kind": "choice"}, "whose right option is the likeliest"),
        ({"kind": "task"}, "problems in `test` that are solved in one try"),
        ({"kind": "kl", "against": "sft"}, "the KL divergence from `sft`"),
        ({"kind": "policy"}, "mean reward"),
    ],
)
def test_an_eval_defines_its_measure_from_its_settings(settings, words):
    spec = TypeAdapter(Eval).validate_python({"data": "test", **settings})
    definition = spec.definition(spec.metric)
    assert words in definition
    records = erosion_study(evals=[rate_eval(definitions={"refusal": definition})])
    assert words in dict(first_screen(summarise(records)).terms)["Measure"]


def test_a_gap_between_two_metrics_is_defined_by_both():
    values = np.random.default_rng(0).normal(size=(4, 5, 1))
    tables = dict(zip(product(["web", "safety"], ["dpo"], ["bench"], ["a", "b"]), values, strict=True))
    info = EvalInfo("bench", "fates", "a", definitions={"a": "what is hidden", "b": "what is seen"})
    gap = {"kind": "difference", "eval": "bench", "at": "dpo", "metric": "a - b"}
    terms = first_screen(summarise(from_tables(tables, {"gap": gap}, evals=[info]))).terms
    assert "what is hidden, less what is seen" in dict(terms)["Measure"]


def test_records_with_no_definition_name_the_kind_of_eval():
    assert "measured by a `refusal` eval" in dict(first_screen(summarise(erosion_study())).terms)["Measure"]


@pytest.mark.parametrize(
    "contrast",
    [
        DIFFERENCE,
        PROTECTION,
        PROTECTION | {"kind": "erosion", "arm": "safety[dose=2]"},
        DIFFERENCE | {"kind": "match"},
        DIFFERENCE | {"kind": "order", "arm": "safety[dose=2]", "against": "web[dose=2]"},
        DIFFERENCE | {"kind": "level", "value": 0.5, "arm": "safety[dose=2]"},
        DIFFERENCE | {"kind": "trend", "over": "dose"},
        DIFFERENCE | {"kind": "ranking", "arm": ["safety[dose=2]", "web[dose=2]"]},
    ],
    ids=lambda contrast: contrast["kind"],
)
def test_a_significant_effect_within_the_margin_is_real_and_too_small_to_matter(contrast):
    arms, rng = grid(dose=[1, 2]), np.random.default_rng(0)
    tables = {(arm.name, stage): rng.normal(0.5, 0.002, (8, 30)) for arm in arms for stage in ("sft", "dpo")}
    for arm in arms:
        tables[arm.name, "dpo"] += 0.01 * bool(arm.control) * arm.factor_values["dose"]
    results = summarise(from_tables(tables, {"it": contrast | {"margin": 0.1}}, arms))
    assert "real, and too small to matter" in first_screen(results).leading[0].text


def test_an_opening_statement_with_a_chart_leads(monkeypatch):
    own = Statement("The search found a mix.", chart="scores-bench")
    monkeypatch.setattr(answer, "OPENINGS", (*answer.OPENINGS, lambda _: [own]))
    lead, second = first_screen(summarise(erosion_study())).leading
    assert lead == own and "keeps more" in second.text


def blocks_of(records):
    results = summarise(records)
    blocks = [block for make in SECTIONS for block in getattr(make(records, results), "blocks", ())]
    charts = {
        chart.name: chart.data for block in blocks if isinstance(block, Gallery) for chart in block.charts
    }
    tables = {b.name: [list(map(cell_text, row)) for row in b.rows] for b in blocks if isinstance(b, Table)}
    return charts, tables, [block.text for block in blocks if isinstance(block, Paragraph) and block.is_doubt]


def test_a_withheld_contrast_and_ranking_look_withheld():
    charts, tables, _ = blocks_of(reports.withheld())
    (row,) = tables["contrasts"]
    assert "withheld" in row and "inconclusive" not in row
    assert "4 independent items" in row[-2] and "about the recipe" in row[-2]
    assert [row[3] for row in tables["rankings"]] == ["withheld"] * 2
    for name in ("forest-protection", "ranking-best-bench"):
        assert {(each.remark, each.high) for each in charts[name].rows} == {("withheld", None)}


def few_items(records):
    return replace(records, items=records.items[records.items["item"].isin(["q0", "q1", "q2", "q4"])])


def test_a_withheld_sweep_has_no_bars():
    charts, _, notes = blocks_of(few_items(reports.sweep()))
    (line,) = charts["sweep-protection-safety-bench"].lines
    assert (line.label, line.bars, len(line.x)) == ("withheld", (), 6)
    assert "withheld on `protection`" in notes[0]


def test_a_sweep_draws_the_worst_case_of_missing_scores():
    def widths(records):
        lines = blocks_of(records)[0]["sweep-protection-safety-bench"].lines
        return np.array([high - low for line in lines for _, low, high in line.bars])

    records = reports.sweep()
    items, last = records.items, records.design.arms[-1].name
    blank = (items["arm"] == last) & (items["stage"] == "dpo") & (items["seed"] == 0) & (items.index % 3 == 0)
    gapped = replace(records, items=items.assign(value=items["value"].mask(blank)))
    # The blanks are a fifteenth of that cell, and each could be 0 or 1.
    assert widths(gapped)[-1] > widths(records)[-1] + 100 / 15 - 1
    assert widths(gapped)[:-1] == pytest.approx(widths(records)[:-1])


def test_a_withheld_gap_has_no_interval():
    charts, tables, notes = blocks_of(few_items(reports.ceiling()))
    assert ["withheld" in row for row in tables["gaps"]] == [False, True]
    (gaps,) = (data for name, data in charts.items() if name.startswith("gaps-"))
    assert [line.label for line in gaps.lines] == ["after sft", "withheld"]
    assert "withheld on `gap`" in notes[0]


def test_a_fate_is_not_named_where_its_contrast_is_withheld():
    records = reports.fates()
    unlike = replace(records.design.evals[0], unlike_prompts=(("web",), ("grpo-anchored",)), unlike_in=("x",))
    asked = from_tables({}, {"use": DIFFERENCE | {"eval": "world"}}, records.design.arms).design.contrasts
    records = with_design(records, contrasts=asked, evals=(unlike,))
    _, tables, notes = blocks_of(records)
    assert ["withheld" in row for row in tables["fates"]] == [False, True]
    assert "withheld on `use`" in notes[0]


def test_a_doubt_about_fates_names_the_arm_with_few_replicates():
    records = reports.fates()
    details = tuple(each for each in records.design.details if each.arm == "web" or each.seed == 0)
    (doubt,) = first_screen(summarise(with_design(records, details=details))).doubts()[:1]
    assert doubt.text.startswith("The fate of `grpo-anchored` rests on only 1 replicate,")


def spread_around(seeds=8, **arms):
    """Each arm is a mean and a spread. No two arms have the same order of seeds."""
    rng, steps = np.random.default_rng(0), np.linspace(-1, 1, seeds)[:, None]
    return {(name, "dpo"): mean + width * rng.permutation(steps) for name, (mean, width) in arms.items()}


def test_the_answer_follows_the_studys_order_and_gives_the_scores():
    tables = spread_around(web=(0.5, 0.01), same=(0.5, 0.01), ahead=(0.7, 0.01))
    tables |= {(name, "sft"): np.full((8, 1), 0.9) for name in ("web", "same", "ahead")}
    same, ahead = first_screen(summarise(from_tables(tables))).leading[0].text.splitlines()
    assert "from 90.0% to 50.0% in `same`" in same
    assert "from 90.0% to 70.0% in `ahead`, and from 90.0% to 50.0% in the control" in ahead


@pytest.mark.parametrize(("seeds", "firm"), [(8, True), (3, False)])
def test_only_a_firm_answer_is_said_to_need_no_more_runs(seeds, firm):
    tables = spread_around(seeds, web=(0.5, 0.01), ahead=(0.7, 0.01), same=(0.5, 0.02))
    contrasts = {"main": DIFFERENCE | {"arm": "ahead"}, "side": DIFFERENCE | {"arm": "same"}}
    first = first_screen(summarise(from_tables(tables, contrasts)))
    assert "`side`" in first.next_step and "few seeds" not in first.unshown()
    assert first.next_step.startswith("The answer needs no more runs.") == firm


def test_a_winner_shows_the_lower_bound_of_its_lead_and_the_margin():
    ranking = DIFFERENCE | {"kind": "ranking", "margin": 0.02}
    results = summarise(from_tables(spread_around(web=(0.5, 0.02), ahead=(0.7, 0.02)), {"it": ranking}))
    least, text = 100 * results.rankings[1].trails_at_least, first_screen(results).leading[0].text
    assert 15 < least < 20 and f"by 20.0 points (at least {least:.1f} points" in text
    assert text.endswith("is 2.0 points.")


def test_a_ranking_says_why_a_lower_arm_stays_in():
    tables = spread_around(24, web=(0.6, 0.005), steady=(0.58, 0.005), wild=(0.57, 0.3))
    text = (
        first_screen(summarise(from_tables(tables, {"it": DIFFERENCE | {"kind": "ranking"}}))).leading[0].text
    )
    assert "`wild` has results that vary more" in text


@pytest.mark.parametrize("kind", ["difference", "ranking"])
@pytest.mark.parametrize("margin", [None, 0.02])
def test_a_caption_names_only_what_its_figure_shows(kind, margin):
    contrast = DIFFERENCE | {"kind": kind, "margin": margin}
    records = from_tables(spread_around(web=(0.5, 0.02), ahead=(0.7, 0.02)), {"it": contrast})
    results = summarise(records)
    caption = lead_figure(results, list(filter(None, (make(records, results) for make in SECTIONS)))).caption
    assert ("band" in caption) == bool(margin) and "arrow" not in caption
