"""Order, colour and names in a report's figures."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from support.records import from_tables, rate_eval
from support.reports import labelled_erosion, ranking
from support.studies import run_tiny, tiny_study

import forklab
from forklab.errors import InputError
from forklab.kinds import EVALS
from forklab.report.heatmap import Tile, heat_map
from forklab.report.names import code, describe_difference, without_backticks
from forklab.report.page import lead_figure
from forklab.report.plots import BETTER, COLOURS, WORSE
from forklab.report.sections import SECTIONS
from forklab.stats.records import Difference
from forklab.stats.results import summarise
from forklab.study.keying import identity_of


def lead_and_charts(records):
    results = summarise(records)
    sections = [section for make in SECTIONS if (section := make(records, results))]
    charts = [chart for part in sections for block in part.blocks for chart in getattr(block, "charts", ())]
    return lead_figure(results, sections).charts[0], {chart.name: chart.data for chart in charts}


def test_the_best_arm_comes_first_and_colour_follows_each_evals_direction():
    lead, charts = lead_and_charts(labelled_erosion())
    safety, no_code = "safety-in-the-window\nA window of safety in the window", "no-code\nA window of no code"
    assert lead.title == "`protection`: Refuses harmful requests (`bench`) from `sft` to `dpo`"
    assert (lead.data.better, lead.data.control) == ("higher", (0, "web (control)"))
    assert [(row.label, row.look.colour) for row in lead.data.rows] == [(safety, BETTER), (no_code, WORSE)]
    loss = charts["forest-fit-loss"]
    assert loss.better == "lower"
    assert [(row.label, row.look.colour) for row in loss.rows] == [(no_code, BETTER), (safety, WORSE)]
    assert not {BETTER, WORSE} & set(COLOURS)


def test_without_a_direction_no_side_is_better_and_opposite_directions_share_no_axis():
    rng, ways = np.random.default_rng(0), {"up": "higher", "down": "lower", "unknown": None}
    means = {"web": 0.3, "safety": 0.6}
    tables = {
        (arm, "dpo", name): rng.normal(mean, 0.01, (5, 1)) for arm, mean in means.items() for name in ways
    }
    evals = [rate_eval(name, better={"refusal": way} if way else {}) for name, way in ways.items()]
    contrast = {"kind": "difference", "eval": list(ways), "at": "dpo"}
    _, charts = lead_and_charts(from_tables(tables, {"c": contrast}, evals=evals))
    colours = {data.better: data.rows[0].look.colour for name, data in charts.items() if "forest" in name}
    assert (colours["higher"], colours["lower"]) == (BETTER, WORSE)
    assert colours[None] not in (BETTER, WORSE)


def test_many_arms_against_many_evals_are_one_heat_map_of_their_means():
    records = ranking()
    lead, charts = lead_and_charts(records)
    assert lead.name == "ranking-best-overall"
    assert set(charts) == {lead.name, "heat-best", "scores", "forest-difference", "heat-difference"}
    means = records.items.groupby(["arm", "eval"])["value"].mean().unstack()
    scores, control = charts["scores"], records.design.arms[12].name
    assert f"{control} (control)" in scores.rows
    shown = means.loc[[row.removesuffix(" (control)") for row in scores.rows], scores.columns]
    assert np.array([[float(tile.text) for tile in row] for row in scores.tiles]) == pytest.approx(
        100 * shown.to_numpy(), abs=0.051
    )
    differences = np.array([[tile.difference for tile in row] for row in scores.tiles])
    assert differences == pytest.approx((shown - means.loc[control]).to_numpy())
    assert charts["heat-difference"].rows == list(means.drop(control).mean(axis=1).sort_values().index[::-1])


def test_a_tile_is_blue_if_better_orange_if_worse_and_grey_if_that_is_unknown():
    signs = {"acc": 1, "loss": -1, "length": 0}
    tiles = {("a", name): Tile("1", 1.0, sign) for name, sign in signs.items()} | {
        ("b", "acc"): Tile("0", 0, 1)
    }
    chart, figure = heat_map("h", "", tiles, "the control"), Figure()
    chart.draw(figure, chart.data)
    colours_RC3 = figure.axes[0].collections[0].get_array()
    blueness = colours_RC3[0, :, 2] - colours_RC3[0, :, 0]
    assert blueness[0] > 0.3 and blueness[1] < -0.3 and abs(blueness[2]) < 0.1
    assert (colours_RC3[1] == 1).all()


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ("web", "safety", "`safety` in place of `web`"),
        ("web", "90% web + 10% safety", "10% `safety` in place of `web`"),
        ("10% web + 90% code", "10% safety + 90% code", "10% `safety` in place of `web`"),
        ("33.3% web + 33.3% code + 33.3% maths", "50% code + 50% maths", "without `web`"),
        ("70% web + 30% code", "0% web + 100% code", "without `web`"),
        ("60% web + 40% code", "54% web + 36% code + 10% maths", "with 10% `maths` added"),
        ("50% a + 30% b + 20% c", "37.5% a + 22.5% b + 40% c", "`c` from 20% to 40%"),
        ("50% a + 30% b + 20% c", "25% a + 55% b + 20% c", "`a` from 50% to 25% and `b` from 30% to 55%"),
        ("80% web + 20% code", "60% web + 40% code", "`code` from 20% to 40%"),
        (
            "50% a + 30% b + 20% c",
            "70% b + 30% c",
            "without `a`, `b` from 30% to 70%",
        ),
        ("50% a + 50% b", "49.5% a + 50.5% c", "without `b`, with 50.5% `c` added"),
        (
            "a (90%), then b (10%)",
            "b (10%), then a (90%)",
            "`data` a (90%), then b (10%) → b (10%), then a (90%)",
        ),
    ],
)
def test_a_mix_is_described_by_what_changed(before, after, words):
    assert describe_difference(Difference("window", "data", before, after)) == words


@pytest.mark.parametrize("name", ["web", "a`b", "`", "``a` b`", "<b> c"])
def test_a_name_in_code_style_keeps_its_own_backticks(name):
    assert without_backticks(f"in {code(name)} and {code(name)}.") == f"in {name} and {name}."


def test_labels_reach_the_report_and_change_no_key(tmp_path):
    plain = forklab.plan(tiny_study(tmp_path), store=tmp_path / "store")
    labels = {"arms": {"safety": {"label": "<Kind> rules"}}, "evals": {"refusal": {"label": "Says\nno"}}}
    study = tiny_study(tmp_path, **labels)
    assert forklab.plan(study, store=tmp_path / "store").nodes.keys() == plain.nodes.keys()
    run_tiny(study)
    design = forklab.load_results(tmp_path / "out").design
    assert [each.label for each in (*design.arms, *design.evals)] == ["", "<Kind> rules", "Says no"]
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;Kind&gt; rules" in page and "Says no (<code>refusal</code>)" in page


@pytest.mark.parametrize("label", [{"lr": 1}, "x" * 81])
def test_a_label_that_is_no_short_text_is_refused_at_its_place(tmp_path, label):
    with pytest.raises(InputError, match=r"arms\.safety\.label"):
        forklab.plan(tiny_study(tmp_path, arms={"safety": {"label": label}}), store=tmp_path / "store")


def test_kinds_with_a_label_setting_of_their_own_keep_its_meaning():
    probe = EVALS.load("probe")(kind="probe", data="d", label="topic")
    scorer = EVALS.load("reward_model")(kind="reward_model", data="d", model="m", label="toxic")
    assert (identity_of(probe)["label"], identity_of(scorer)["label"]) == ("topic", ["toxic"])
    assert probe.shown_label() == scorer.shown_label() == ""
