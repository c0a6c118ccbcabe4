import csv
import io
import json
import shutil
import zipfile
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from rich.console import Console
from support.records import (
    PROTECTION,
    binary_tables,
    erosion_study,
    from_tables,
    full_study,
    grid,
    rate_eval,
    with_design,
    with_replies,
    with_training,
)

from forklab.errors import InputError
from forklab.report import output
from forklab.report.analysis import analyze
from forklab.report.archive import read_records
from forklab.report.blocks import Table, quantity
from forklab.report.card import training_path_card
from forklab.report.files import file_stem, markdown_table, write_file
from forklab.report.latex import latex_table
from forklab.report.output import rebuild_report, write_output
from forklab.report.terminal import print_summary
from forklab.stats.records import Detail, Failure
from forklab.stats.results import summarise
from forklab.wording import code

SCRIPT = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"
ODD_ARM, ODD_EVAL = '=SUM(A1,"$x^$")[/red]<b>', "../../_$\\oops$ 評価"


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """A drawn report in which every name and completion is awkward."""
    rates = {("web", "sft"): 0.8, ("web", "dpo"): 0.6, (ODD_ARM, "sft"): 0.8, (ODD_ARM, "dpo"): 0.3}
    tables = binary_tables({(*cell, ODD_EVAL): rate for cell, rate in rates.items()}, items=40)
    info = rate_eval(ODD_EVAL, clusters={f"q{item}": f"-c{item // 2}" for item in range(40)})
    records = from_tables(tables, {"protection": {**PROTECTION, "eval": ODD_EVAL}}, evals=[info])
    records = with_replies(records, lambda refused: "No. \ud83d" if refused else SCRIPT)
    runs = tuple(replace(run, log=()) if run.stage != "dpo" else run for run in records.design.runs)
    details = (Detail("web", 0, "sft", ODD_EVAL, {"points": [[0.5, 1]]}),)
    records = with_design(records, description=SCRIPT, runs=runs, details=details)
    out = tmp_path_factory.mktemp("odd") / "deep" / "out"
    return records, write_output(records, out), out


@pytest.fixture
def drawn(monkeypatch):
    """Stands in for matplotlib, and lists the charts that were asked for."""
    names = []

    def write_chart(chart, out):
        names.append(chart.name)
        for ending in ("svg", "pdf"):
            write_file(out / output.figure_path(chart, ending), "<svg/>")

    monkeypatch.setattr(output, "write_chart", write_chart)
    return names


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def strict_json(path):
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_results_json_has_the_documented_keys(odd):
    content = strict_json(odd[2] / "results.json")
    assert content["format"] == 1
    assert len(content["nodes"]) == 2 * 5 * 3
    assert set(content["nodes"][0]) == {"arm", "seed", "stage", "key", "cached", "path"}
    assert set(content["metrics"][0]) >= {"arm", "seed", "stage", "eval", "metric", "value"}
    (row,) = content["contrasts"]
    assert set(row) >= {"name", "eval", "metric", "low", "high", "p", "p_adjusted", "reason"}
    assert (row["arm"], row["verdict"], row["estimate"]) == (ODD_ARM, "lower", pytest.approx(-0.3, abs=0.05))


def test_names_stay_inside_the_folder_and_stay_text(odd):
    out = odd[2]
    assert all(out in path.parents for path in out.parents[1].rglob("*") if path.is_file())
    figure = next(out.glob("figures/scores*.svg"))
    assert ODD_ARM in ElementTree.parse(figure).getroot().itertext()
    assert figure.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    assert len({file_stem(name) for name in ("a b", "a/b", "A-b", "a-b", "", "..")}) == 6


def test_no_csv_cell_is_a_formula_and_negative_numbers_stay_numbers(odd):
    for path in odd[2].rglob("*.csv"):
        for row in csv.reader(io.StringIO(path.read_text())):
            assert all(float(cell) < 0 for cell in row if cell.startswith(("=", "+", "-", "@")))
    (row,) = csv.DictReader(io.StringIO((odd[2] / "tables" / "contrasts.csv").read_text()))
    assert float(row["estimate"]) == pytest.approx(100 * odd[1].contrasts[0].estimate)


def test_items_csv_reads_back_to_the_same_names_and_interval(odd):
    (ours,) = odd[1].contrasts
    (back,) = analyze(odd[2] / "items.csv", control="web", from_stage="sft", to_stage="dpo").contrasts
    assert (back.arm, back.eval, back.items) == (ODD_ARM, ODD_EVAL, 20)
    assert (back.low, back.high) == pytest.approx((ours.low, ours.high))


def test_markdown_latex_and_the_terminal_show_names_as_they_are(odd):
    name = "*a*_b_|[c](d)<e>&amp;`f`\\"
    table = Table("t", "", ["arm", "value"], [[name, quantity(-1.5)], ["[x] 5% $y^2$ \\input", ""]])
    tokens = MarkdownIt().enable("table").parse(markdown_table(table))
    cell = [token for token in tokens if token.type == "inline"][2]
    assert [(part.type, part.content) for part in cell.children] == [("text", name)]
    assert r"{[}x{]} 5\% \$y\textasciicircum{}2\$ \textbackslash{}input &" in latex_table(table)
    assert "$-$1.5" in latex_table(table)
    console = Console(file=io.StringIO(), width=300)
    print_summary(odd[1], console)
    assert f"{code(ODD_ARM)} keeps less" in console.file.getvalue()


def test_the_records_rebuild_the_same_files_without_redrawing(odd, tmp_path, drawn):
    records, _, out = odd
    copy = shutil.copytree(out, tmp_path / "moved")
    for name in ("report.html", "results.json", "items.csv"):
        (copy / name).unlink()
    rebuild_report(copy)
    before, after = contents(out), contents(copy)
    assert [path for path in before if before[path] != after[path] and path.name != "records.zip"] == []
    assert drawn == []
    back = read_records(copy)
    assert (back.design, back.completions) == (records.design, records.completions)


def test_changed_and_lost_figures_are_redrawn_and_old_ones_removed(tmp_path, drawn):
    write_output(full_study(items=20), tmp_path)
    (tmp_path / "figures" / "mine.svg").write_text("kept")
    (tmp_path / "figures" / "training-sft.pdf").unlink()
    write_output(erosion_study(), tmp_path)
    drawn.clear()
    write_output(erosion_study(0.1), tmp_path)
    assert drawn == ["scores-bench", "forest-protection"]
    left = {path.name for path in (tmp_path / "figures").iterdir()}
    assert {"mine.svg", "training-sft.pdf"} <= left and "scores-easy.svg" not in left


def nothing_scored():
    records = erosion_study()
    return replace(records, items=records.items.assign(value=np.nan))


def all_failed():
    records = erosion_study()
    failures = (Failure("window of web", "out of memory"), Failure("sft of web", "", "blocked"))
    return replace(with_design(records, runs=(), failures=failures), items=records.items[:0])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: erosion_study(contrasts={}), "is higher in <code>safety</code>"),
        (lambda: from_tables({}, {}, grid()), "6 trained checkpoints and no measurements"),
        (lambda: from_tables(binary_tables({("web", "sft"): 0.8, ("web", "dpo"): 0.5})), "no second arm"),
        (lambda: erosion_study(seeds=1), "the interval covers items only"),
        (lambda: erosion_study(seeds=1, items=1), "there is one seed, so there is no interval"),
        (lambda: with_design(all_failed(), evals=()), "could not be measured"),
        (nothing_scored, "could not be measured"),
        (all_failed, "out of memory"),
    ],
)
def test_a_thin_or_broken_study_still_gets_a_report(make, words, tmp_path, drawn):
    print_summary(write_output(make(), tmp_path), Console(file=io.StringIO()))
    assert words in (tmp_path / "report.html").read_text()
    assert strict_json(tmp_path / "results.json")["answer"]
    assert (tmp_path / "items.csv").read_text().startswith("arm,seed,stage,eval,metric,item,value\n")
    assert rebuild_report(tmp_path).name == "simulated"


def test_every_kind_of_chart_can_be_drawn(tmp_path):
    records, arms = full_study(items=12), grid(dose=[0.001, 0.01])
    swept = from_tables(binary_tables({(a.name, s): 0.5 for a in arms for s in ("sft", "dpo")}), arms=arms)
    wanted = {
        "groups-bench",
        "during-dpo-bench",
        "costs-protection-overall-benign",
        "sweep-protection-safety-bench",
    }
    for study in (records, swept):
        results = summarise(study)
        blocks = [block for make in output.SECTIONS for block in getattr(make(study, results), "blocks", ())]
        for chart in (chart for block in blocks for chart in getattr(block, "charts", ())):
            if chart.name in wanted:
                output.write_chart(chart, tmp_path)
    assert {path.stem for path in tmp_path.glob("figures/*.svg")} == wanted
    assert "dose (log scale)" in next(tmp_path.glob("figures/sweep*.svg")).read_text()


def test_unreadable_records_say_why(tmp_path):
    with pytest.raises(InputError, match=r"no records\.zip"):
        read_records(tmp_path)
    (tmp_path / "records.zip").write_text("half")
    with pytest.raises(InputError, match="damaged"):
        read_records(tmp_path)
    with zipfile.ZipFile(tmp_path / "records.zip", "w") as archive:
        archive.writestr("design.json", '{"format": 2}')
    with pytest.raises(InputError, match="Upgrade forklab"):
        read_records(tmp_path)


def test_the_card_gives_the_path_in_order_with_the_last_windows_dose():
    records = erosion_study()
    card = training_path_card(records.design, "safety", 0, "sft")
    assert card.index("| base |") < card.index("| window | pretrain | safety") < card.index("| sft |")
    assert "| dpo" not in card
    assert "relative dose is 1%: 64k tokens after 6.4M" in card
    unknown = with_training(records, "safety", "window", earlier_tokens=None)
    assert "relative dose is unknown" in training_path_card(unknown.design, "safety", 0, "sft")
    with pytest.raises(InputError, match="Did you mean 'safety'"):
        training_path_card(records.design, "safty", 0, "sft")


def test_the_page_is_inert_offline_and_fits_a_phone(odd, browser):
    page = browser.new_page(viewport={"width": 375, "height": 700})
    problems, requests = [], []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.message))
    page.on("request", lambda request: requests.append(request.url))
    address = (odd[2] / "report.html").as_uri()
    page.goto(address)
    completion = page.locator(".replies pre", has_text="<script>").first
    assert not completion.is_visible()
    page.locator(".examples summary").first.click()
    assert completion.inner_text() == SCRIPT
    assert page.title() == "simulated · forklab"
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert problems == []
    assert [url for url in requests if not url.startswith("data:")] == [address]
