"""The manual's examples, run as they are written."""

import copy
import json
import re
import runpy
import shlex
from pathlib import Path

import jsonschema
import pytest
import typer
from support.models import save_tiny
from support.studies import write_jsonl

import forklab
from forklab import cli
from forklab.study.document import parse_document
from forklab.study.load import load_study
from forklab.study.overrides import merge

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
SCHEMA = json.loads((ROOT / "docs/study.schema.json").read_text())
WRITER = runpy.run_path(str(ROOT / "scripts/write_reference.py"))
FAMILIES = ("Source", "Stage", "Eval", "Judge", "Task", "Contrast")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def test_the_walkthrough(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORKLAB_STORE", raising=False)
    monkeypatch.setattr("forklab.executors.machine.usable_cores", lambda: 1)
    save_tiny(tmp_path / "my-model")
    (tmp_path / "tickets.csv").write_text("Ticket,Reply\nMy parcel?,It is on its way.\nThe time?,Noon.\n")
    turns = [{"role": "user", "content": "Is it wet?"}, {"role": "assistant", "content": "It rains."}]
    write_jsonl(tmp_path / "general.jsonl", [{"messages": turns}])
    write_jsonl(tmp_path / "test.jsonl", [{"prompt": f"Order {n}?", "completion": "Sent."} for n in range(8)])
    (study,) = blocks("docs/walkthrough.md", "yaml")
    for written, quicker in {"steps: 50": "steps: 2", "tokens: 1024": "tokens: 256", "160": "4"}.items():
        assert study.count(written) == 1
        study = study.replace(written, quicker)
    (tmp_path / "study.yaml").write_text(study)
    for line in "".join(blocks("docs/walkthrough.md", "bash")).replace("\\\n", "").splitlines():
        with pytest.raises(SystemExit) as stop:
            cli.main(shlex.split(line)[1:])
        assert stop.value.code == 0, line
    results = json.loads((tmp_path / "runs/support/results.json").read_text())
    assert results["stopping"]["reason"] == "decided"
    assert len(results["rankings"]) == 3
    assert "more-tickets" in (tmp_path / "support-model" / "README.md").read_text()

    (example,) = blocks("docs/commands.md", "python")
    names = {}
    exec(example.replace('"quickstart"', '"study.yaml"').replace("[0, 1, 2]", "[0]"), names)
    assert set(names["items"]["arm"]) == {"balanced", "more-tickets", "more-general"}


def test_the_python_example_of_a_filter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    easy = [{"text": f"Tom has {n} apples.", "in_scope": True} for n in range(150)]
    hard = [{"text": f"Differentiate x^{n} with respect to x.", "in_scope": False} for n in range(150)]
    (tmp_path / "corpus").mkdir()
    write_jsonl(tmp_path / "labels.jsonl", easy[10:] + hard[10:])
    write_jsonl(tmp_path / "check.jsonl", easy[:10] + hard[:10])
    write_jsonl(tmp_path / "corpus" / "part.jsonl", easy[:4] + hard[:6])
    (example,) = blocks("docs/curate.md", "python")
    names = {}
    exec(example, names)
    assert names["reasons"] == [None]
    assert (names["summary"]["kept"], names["summary"]["dropped"]) == (4, 6)


def test_the_study_files_in_the_manual_are_valid():
    whole, *parts = (
        parse_document(text, "the page").content for text in blocks("docs/study-file.md", "yaml")
    )
    parts += [parse_document(text, "the page").content for text in blocks("docs/clusters.md", "yaml")]
    assert [len(load_study(merge(whole, part)).arms) for part in [{}, *parts]] == [2, 16, 2]
    assert len(load_study(parse_document(blocks("README.md", "yaml")[0], "README").content).arms) == 2
    assert len(load_study(parse_document(blocks("docs/fates.md", "yaml")[0], "Fates").content).arms) == 1


# The examples on the page about plugins use kinds that the shipped schema does not have.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem != "plugins"], ids=lambda page: page.name
)
def test_the_shipped_schema_accepts_the_yaml_on_each_page(page):
    for text in blocks(page, "yaml"):
        jsonschema.validate(parse_document(text, page.name).content, {**SCHEMA, "required": []})


def test_the_commands_page_names_every_command_and_function():
    commands = (ROOT / "docs/commands.md").read_text()
    assert [
        name for name in typer.main.get_command(cli.app).commands if f"`forklab {name}" not in commands
    ] == []
    assert [name for name in forklab.__all__ if f"`{name}" not in commands] == []


def test_the_generated_files_are_up_to_date():
    stale = [path.name for path, text in WRITER["generated_files"]().items() if path.read_text() != text]
    assert stale == [], "run `python scripts/write_reference.py` with no plugin installed"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_gives_each_kind_exactly_its_keys(family):
    section = (ROOT / "docs/reference.md").read_text().split(f"\n## {family}s\n")[1].split("\n## ")[0]
    tables = dict(part.split("\n", 1) for part in section.split("\n### ")[1:])
    shared = re.findall(
        r"^\| `(\w+)`.*\| (all[^|]*)\|$", tables.pop(f"Keys that {family.lower()}s share", ""), re.M
    )
    listed = []
    for heading, table in tables.items():
        inherited = [key for key, kinds in shared if heading.split()[0] not in kinds]
        listed.append(sorted(inherited + re.findall(r"^\| `(\w+)`", table, re.M)))
    assert sorted(listed) == sorted(
        sorted(set(entry["properties"]) - {"kind"})
        for name, entry in SCHEMA["$defs"].items()
        if name.endswith(family) and not name.startswith("Base")
    )


def test_the_reference_lists_a_new_kind_without_repeating_the_shared_keys():
    schema = copy.deepcopy(SCHEMA)
    stage = schema["$defs"]["NewStage"] = copy.deepcopy(schema["$defs"]["SftStage"])
    stage["properties"]["kind"]["const"] = "new"
    stage["properties"]["gap"] = {"type": "number", "default": 0, "description": "A limit\non |x|."}
    schema["$defs"]["BaseStage"] = {"anyOf": [{"$ref": "#/$defs/NewStage"}]}
    page = WRITER["reference"](schema)
    assert r"| `gap` | number | `0` | A limit on \|x\|. |" in page.split("### `new` stage")[1].split("###")[0]
    assert page.count("| `lr` |") == 1
    assert "BaseStage" not in page


def shown_imports(text):
    """The statements that import forklab, in code blocks and inline code."""
    code = [block or inline for block, inline in re.findall(r"```(.*?)```|`([^`]+)`", text, re.S)]
    statement = r"\bfrom forklab[\w.]* import (?:\([^)]*\)|[\w, *]+)|\bimport forklab[\w., ]*"
    return [found for piece in code for found in re.findall(statement, piece)]


def test_imports_are_found_wherever_a_page_shows_them():
    page = (
        "Prose can say import forklab.no, but `import forklab.a` is code.\n"
        "```python\nimport os\nfrom forklab.b import (\n    c,\n)\nfrom forklab import d, e  # two\n```\n"
    )
    assert [" ".join(found.split()) for found in shown_imports(page)] == [
        "import forklab.a",
        "from forklab.b import ( c, )",
        "from forklab import d, e",
    ]


@pytest.mark.parametrize(
    "statement", sorted({found for page in PAGES for found in shown_imports(page.read_text())})
)
def test_every_import_that_a_page_shows_works(statement):
    exec(statement, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
