"""Each shape of report as a reader gets it: in a browser, on paper, and as tables in an article."""

import io
import re
import shutil
import subprocess

import pytest
from matplotlib.image import imread
from support.reports import REPORTS

from forklab.report.blocks import Table, quantity
from forklab.report.latex import latex_table
from forklab.report.output import write_output

SCREENS = {"desk": (1200, 750), "phone": (390, 844)}
A4 = (688, 1017)  # In pixels, within the page's margins.
# With every fold open: the elements that pass an edge of the window, or whose content passes their own.
WHAT_IS_CUT = """() => {
  document.querySelectorAll('details').forEach(fold => { fold.open = true; });
  const width = document.documentElement.clientWidth;
  return [...document.body.querySelectorAll('*')].filter(element => {
    const box = element.getBoundingClientRect();
    // The lines of the tree reach out of its nodes on purpose.
    const spills = !element.matches('.node') && element.scrollWidth > element.clientWidth + 1;
    return box.width > 0 && (box.left < -1 || box.right > width + 1 || (element.clientWidth > 0 && spills));
  }).map(element => `${element.tagName} ${element.textContent.trim().slice(0, 60)}`);
}"""
CUT_IN_FIGURES = """() => [...document.querySelectorAll('svg text')].filter(text => {
  const inner = text.getBoundingClientRect(), outer = text.ownerSVGElement.getBoundingClientRect();
  return ['left', 'top'].some(side => inner[side] < outer[side] - 1)
    || ['right', 'bottom'].some(side => inner[side] > outer[side] + 1);
}).map(text => text.textContent)"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("reports")
    for name, make in REPORTS.items():
        write_output(make(), root / name)
    return {name: root / name for name in REPORTS}


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def show(tab, folders):
    """Opens a report by name, in a window of the given width and height."""

    def show(name, size=SCREENS["desk"], media="screen", scheme="light"):
        tab.set_viewport_size({"width": size[0], "height": size[1]})
        tab.emulate_media(media=media, color_scheme=scheme)
        tab.goto((folders[name] / "report.html").as_uri())
        return tab

    return show


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.parametrize("name", REPORTS)
def test_nothing_is_cut_on_a_screen(show, name, screen):
    page = show(name, SCREENS[screen])
    assert page.evaluate(WHAT_IS_CUT) == []
    if screen == "desk":  # There is room for every table, so none has to become cards.
        assert page.locator("thead:visible").count() == page.locator("table").count() > 0


@pytest.mark.parametrize("name", REPORTS)
def test_nothing_is_cut_on_a4_or_within_a_figure(show, folders, name):
    page = show(name, A4, media="print")
    assert page.evaluate(WHAT_IS_CUT) == []
    page.goto("about:blank")
    page.set_content("".join(path.read_text() for path in folders[name].glob("figures/*.svg")))
    assert page.locator("svg text").count() > 0
    assert page.evaluate(CUT_IN_FIGURES) == []


DOUBTS = {
    "fates": ["only 3 seeds"],
    "ceiling": ["only 3 seeds", "6 independent items"],
    "sweep": ["not matched before the update"],
    "interim": ["Interim report, of the first 10 seeds"],
    "failed_node": ["CUDA out of memory", "Results are missing"],
    "withheld": ["4 independent items cannot show"],
    "crowded": ["CUDA out of memory", "barely moved", "more doubt"],
}


def in_view(page, selector):
    """The text of the elements that lie wholly within the first screen."""
    bar = page.locator(".to-sections").bounding_box()
    height = bar["y"] if bar else page.viewport_size["height"]
    boxes = ((each, each.bounding_box()) for each in page.locator(selector).all())
    return [each.inner_text() for each, box in boxes if 0 <= box["y"] <= height - box["height"]]


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.parametrize("name", DOUBTS)
def test_the_answer_and_its_doubts_are_on_the_first_screen(show, name, screen):
    page = show(name, SCREENS[screen])
    assert in_view(page, ".statement")
    doubts = " ".join(in_view(page, "#doubts"))
    assert [words for words in DOUBTS[name] if words not in doubts] == []


@pytest.mark.parametrize("name", ["labelled_erosion", "ranking", "sweep", "fates", "withheld"])
def test_the_first_screen_of_a_desk_has_the_terms_and_a_large_figure(show, name):
    page = show(name)
    assert "Measure" in in_view(page, ".terms")[0]
    assert in_view(page, ".told") and in_view(page, "figure.lead")
    assert page.locator("figure.lead img").bounding_box()["height"] > 220


def test_the_other_findings_are_rows_with_their_details_folded(show):
    row = show("labelled_erosion").locator(".findings tr", has_text="fit").first
    assert "95% interval" in row.inner_text() and "Holm" not in row.inner_text()
    row.locator("summary").click()
    assert "Holm" in row.inner_text()


def test_the_check_finds_a_table_that_is_too_wide(show):
    page = show("ranking", SCREENS["phone"])
    page.evaluate("document.querySelectorAll('.fit').forEach(box => { box.style.fontSize = '1px'; })")
    assert any(found.startswith("TABLE") for found in page.evaluate(WHAT_IS_CUT))


@pytest.mark.parametrize("screen", SCREENS)
def test_the_way_to_the_sections_stays_in_view(show, screen):
    page = show("sweep", SCREENS[screen])
    page.locator("footer").scroll_into_view_if_needed()
    box = page.locator("nav a" if screen == "desk" else ".to-sections").last.bounding_box()
    assert 0 <= box["y"] <= SCREENS[screen][1] - box["height"]


def test_every_figure_and_table_is_saved_from_the_page_alone(show, folders, tmp_path):
    page, folder = show("interim"), folders["interim"]
    page.goto(f"file://{shutil.copy(folder / 'report.html', tmp_path)}")
    files = {path.name: path for part in ("figures", "tables") for path in (folder / part).iterdir()}
    assert set(page.locator("a[download]").evaluate_all("links => links.map(a => a.download)")) == set(files)
    for name in ("scores-bench.svg", "scores-bench.pdf", "contrasts.csv", "contrasts.md", "contrasts.tex"):
        with page.expect_download() as download:
            page.locator(f"a[download='{name}']").click()
        assert download.value.suggested_filename == name
        assert download.value.path().read_bytes() == files[name].read_bytes()


@pytest.mark.parametrize(("scheme", "dark"), [("light", False), ("dark", True)])
def test_the_page_and_its_figures_follow_dark_mode(show, scheme, dark):
    page = show("interim", scheme=scheme)
    for part in (page, page.locator("img").first):
        assert (imread(io.BytesIO(part.screenshot()))[..., :3].mean() < 0.5) == dark


def test_a_table_marks_the_control_colours_by_outcome_and_keeps_prose_out(show):
    page = show("labelled_erosion")
    row = page.locator("#table-contrasts tr", has_text="fit").filter(has_text="safety-in-the-window")
    # This arm's loss is higher, which is worse.
    assert row.locator(".badge.worse").inner_text() == "worse"
    assert row.locator(".label").inner_text() == "A window of safety in the window"
    assert max(map(len, page.locator("#table-contrasts td").all_inner_texts())) < 60
    row.locator(".note-cell a").click()
    assert "Holm" in page.locator("li:target").inner_text()
    assert (
        page.locator("#table-training td", has=page.locator(".control")).first.inner_text().startswith("web")
    )
    assert page.locator(".tree em").all_inner_texts() == [
        "10% safety in place of open-web-math",
        "without the-stack",
    ]


def awkward_tables():
    numbers = [quantity(-1234.5 * at) for at in range(30)]
    yield Table("wide", "", ["arm", *(f"MMW measure {at}" for at in range(30))], [["W" * 64, *numbers]] * 3)
    yield Table(
        "long", "", ["arm", "value"], [[f"arm {at} {'wide words ' * (at % 20)}", "x"] for at in range(150)]
    )
    yield Table("text", "", ["what", "value"], [["[%#&_~^\\{}]" * 20, "m" * 400], ["→ ± × R²", "0" * 200]])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_every_table_fits_the_text_of_an_article(folders, tmp_path):
    tables = [path.read_text() for folder in folders.values() for path in folder.glob("tables/*.tex")]
    too_wide = r"\noindent\rule{346pt}{1pt}\par"  # It shows that the log reports what does not fit.
    body = "\n".join([*tables, *map(latex_table, awkward_tables()), too_wide])
    source = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    (tmp_path / "paper.tex").write_text(source)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    assert re.findall(r"Overfull .*?\)", done.stdout) == [r"Overfull \hbox (1.0pt too wide)"]


def test_a_wide_latex_table_is_split_and_each_part_names_its_rows():
    columns = [f"c{at}" for at in range(30)]
    text = latex_table(
        Table("t", "", ["arm", *columns], [["web", *(quantity(100.5 + at) for at in range(30))]])
    )
    rows = re.findall(r"^web & (.*) \\\\$", text, re.MULTILINE)
    assert [cell for row in rows for cell in row.split(" & ")] == [str(100.5 + at) for at in range(30)]
    # Four digits and a point take 19.4 points at this size, and the gap between columns is 7.
    assert 1 < len(rows) == text.count(r"\begin{tabular}")
    assert max(len(row.split(" & ")) for row in rows) * (19.4 + 7) < 345
