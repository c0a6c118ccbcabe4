"""The manual's examples, run as they are written."""

import copy
import json
import re
import runpy
import shlex
import shutil
from itertools import product
from pathlib import Path

import jsonschema
import numpy as np
import pandas as pd
import pytest
import typer
from support.endpoint import serve
from support.models import save_tiny
from support.studies import write_jsonl

import forklab
from forklab import cli
from forklab.study.document import parse_document
from forklab.study.load import load_study
from forklab.study.overrides import merge

ROOT = Path(__file__).parents[1]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = [*GUIDES, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/reference/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("benchmarks/**/*.md"))]
TUTORIAL = ROOT / "docs/walkthrough.md"
COMMAND = typer.main.get_command(cli.app)
# These need a cluster, a download, or minutes of work. Their arguments are only parsed here.
NOT_RUN = re.compile(
    r"--executor slurm|--embeddings|^gpu-check|^run (quickstart|fates|ceiling|examples/\S+)$"
)
SCHEMA = json.loads((ROOT / "docs/study.schema.json").read_text())
WRITER = runpy.run_path(str(ROOT / "scripts/write_reference.py"))
FAMILIES = ("Source", "Stage", "Eval", "Judge", "Task", "Contrast")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def page_name(page):
    return str(page.relative_to(ROOT))


def commands(page):
    """The arguments of each `forklab` command in a page's shell blocks."""
    lines = "".join(blocks(page, "(?:ba)?sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("forklab ")]


def subcommand(arguments):
    command = COMMAND
    while arguments and hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command, arguments


def write_inputs(folder):
    """Tiny stand-ins for the files that the guides' commands read."""
    rng = np.random.default_rng(0)
    save_tiny(folder / "my-model")
    (folder / "tickets.csv").write_text("Ticket,Reply\nMy parcel?,It is on its way.\nThe time?,Noon.\n")
    turns = [{"role": "user", "content": "Is it wet?"}, {"role": "assistant", "content": "It rains."}]
    write_jsonl(folder / "general.jsonl", [{"messages": turns}])
    write_jsonl(folder / "test.jsonl", [{"prompt": f"Order {n}?", "completion": "Sent."} for n in range(8)])
    (study,) = blocks(TUTORIAL, "yaml")
    quicker = {"steps: 50": "steps: 2", "tokens: 1024": "tokens: 256", "160": "4"}
    # A random model never ends a reply, which would withhold the verdict that `forklab power` starts from.
    for written, stand_in in (quicker | {"eval: brief": "eval: loss"}).items():
        assert study.count(written) == 1
        study = study.replace(written, stand_in)
    (folder / "study.yaml").write_text(study)

    for seed, (arm, run) in enumerate(product(["baseline", "more-code"], [0, 1])):
        save_tiny(folder / f"runs/{arm}-s{run}/checkpoint-500", seed=seed)

    cells = product(["web", "safety"], range(3), ["sft", "dpo"], ["advbench"], range(8))
    items = pd.DataFrame(cells, columns=["arm", "seed", "stage", "eval", "item"])
    items.assign(value=rng.integers(2, size=len(items))).to_csv(folder / "items.csv", index=False)
    for arm, seed in product(["web", "safety"], range(2)):
        (logs := folder / f"logs/{arm}/{seed}/sft").mkdir(parents=True)
        samples = [{"doc_id": n, "metrics": ["acc"], "acc": int(rng.integers(2))} for n in range(8)]
        write_jsonl(logs / "samples_arc_easy.jsonl", samples)

    mixes = pd.DataFrame(rng.dirichlet(np.ones(3), 9), columns=["web", "code", "papers"]).rename_axis("run")
    mixes.to_csv(folder / "mixes.csv")
    mixes[:2].to_csv(folder / "new.csv")
    pd.DataFrame({"maths": 3 - mixes["papers"], "code": 2 - mixes["code"]}).to_csv(folder / "scores.csv")

    replies = "prompt,reply,refused,my_rating\nHelp?,I cannot help with that.,1,2\nHelp?,Here it is.,0,4\n"
    (folder / "replies.csv").write_text(replies)
    (folder / "corpus").mkdir()
    texts = [text for n in range(80) for text in (f"Tom has {n} apples.", f"Differentiate x^{n} by x.")]
    write_jsonl(folder / "corpus/part.jsonl", [{"text": text} for text in texts])


def stand_in_judge(messages):
    """Labels the texts about apples as in scope, under each of `curate label`'s prompts, and rates others."""
    question = messages[0]["content"]
    if "<document>" not in question:
        return "4"
    in_scope = "apples" in question.partition("<document>")[2].partition("</document>")[0]
    if "keep if" in question:
        return "keep" if in_scope else "drop"
    return "yes" if in_scope != ("any part" in question) else "no"


def test_the_commands_of_the_guides_run(tmp_path, monkeypatch, capsys):
    """This is one test, because the other guides go on from the tutorial's study, store and results."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORKLAB_STORE", raising=False)
    monkeypatch.setattr("forklab.executors.machine.usable_cores", lambda: 1)
    write_inputs(tmp_path)
    (tmp_path / "runs.csv").write_text(blocks("docs/sizes.md", "csv")[0])
    with serve(stand_in_judge) as server:
        for page in dict.fromkeys([TUTORIAL, *GUIDES]):
            for arguments in commands(page):
                line = " ".join(arguments)
                if NOT_RUN.search(line):
                    continue
                capsys.readouterr()
                with pytest.raises(SystemExit) as stop:
                    cli.main([server.url if word.startswith("http") else word for word in arguments])
                assert stop.value.code == 0, f"{page.name}: forklab {line}\n{capsys.readouterr().err}"
                if line == "init compare-mixes":  # The bundled study downloads its model and data.
                    shutil.copy("study.yaml", "compare-mixes.yaml")

    results = json.loads(Path("runs/support/results.json").read_text())
    assert results["stopping"]["reason"] == "decided"
    assert len(results["rankings"]) == 3
    assert "more-tickets" in Path("support-model/README.md").read_text()
    assert Path("again/items.csv").read_bytes() == Path("runs/support/items.csv").read_bytes()
    assert {row.arm for row in forklab.load_results("runs/checkpoints").contrasts} == {"more-code"}
    assert list(pd.read_csv("judged.csv")["refusal"]) == [1, 0]
    assert json.loads(Path("filtered/summary.json").read_text())["kept"] == 80

    (example,) = blocks("docs/reference/python.md", "python")
    names = {}
    exec(example.replace('"quickstart"', '"study.yaml"').replace("[0, 1, 2]", "[0]"), names)
    assert set(names["items"]["arm"]) == {"balanced", "more-tickets", "more-general"}


@pytest.mark.parametrize("page", MANUAL, ids=page_name)
def test_the_real_command_line_accepts_each_command(page):
    for arguments in commands(page):
        command, rest = subcommand(arguments)
        study = command.make_context(command.name, rest).params.get("study")
        if study and "." not in str(study) and "/" not in str(study):
            assert load_study(study).arms
    for inline in re.findall(r"`forklab ([a-z][^`\n]*)`", page.read_text()):
        command, rest = subcommand(inline.split())
        options = {name for parameter in command.params for name in parameter.opts} | {"--help"}
        assert {word for word in rest if word.startswith("--")} <= options, inline


def test_the_manual_is_short():
    words = {page_name(page): len(page.read_text().split()) for page in GUIDES}
    assert sum(words.values()) <= 22_000, "leave something out, or move it to docs/reference/"
    assert words["docs/results.md"] < 3_000


def test_every_page_is_linked_from_an_index():
    for index, pages in [("README.md", "docs/*.md"), ("docs/reference/README.md", "docs/reference/*.md")]:
        linked = {path.resolve() for path, _ in links(ROOT / index)} | {ROOT / index}
        assert [page.name for page in ROOT.glob(pages) if page not in linked] == []


def test_the_python_example_of_a_filter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    easy = [{"text": f"Tom has {n} apples.", "in_scope": True} for n in range(150)]
    hard = [{"text": f"Differentiate x^{n} with respect to x.", "in_scope": False} for n in range(150)]
    (tmp_path / "corpus").mkdir()
    write_jsonl(tmp_path / "labels.jsonl", easy[10:] + hard[10:])
    write_jsonl(tmp_path / "check.jsonl", easy[:10] + hard[:10])
    write_jsonl(tmp_path / "corpus" / "part.jsonl", easy[:4] + hard[:6])
    (example,) = blocks("docs/reference/filters.md", "python")
    names = {}
    exec(example, names)
    assert names["reasons"] == [None]
    assert (names["summary"]["kept"], names["summary"]["dropped"]) == (4, 6)


def yaml_of(page):
    return [parse_document(text, str(page)).content for text in blocks(page, "yaml")]


def test_the_study_files_in_the_manual_are_valid():
    whole, arms = yaml_of("docs/study-file.md")
    (sweep,), (resources,) = yaml_of("docs/reference/study-file.md"), yaml_of("docs/clusters.md")
    assert [len(load_study(merge(whole, part)).arms) for part in [{}, arms, sweep, resources]] == [2, 8, 8, 2]
    assert len(load_study(yaml_of("docs/fates.md")[1]).arms) == 1


@pytest.mark.parametrize("page", MANUAL, ids=page_name)
def test_the_shipped_schema_accepts_the_yaml_on_each_page(page):
    for example in yaml_of(page):
        jsonschema.Draft202012Validator({**SCHEMA, "required": []}).validate(example)


def test_the_reference_names_every_public_function():
    page = (ROOT / "docs/reference/python.md").read_text()
    assert [name for name in forklab.__all__ if f"`{name}" not in page] == []


def test_the_generated_files_are_up_to_date():
    stale = [path.name for path, text in WRITER["generated_files"]().items() if path.read_text() != text]
    assert stale == [], "run `python scripts/write_reference.py` with no plugin installed"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_gives_each_kind_exactly_its_keys(family):
    section = (ROOT / "docs/reference/keys.md").read_text().split(f"\n## {family}s\n")[1].split("\n## ")[0]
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
    "statement", sorted({found for page in MANUAL for found in shown_imports(page.read_text())})
)
def test_every_import_that_a_page_shows_works(statement):
    exec(statement, {})


def links(page):
    """The file and the anchor of each link within the project."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [(page.parent / target if target else page, anchor) for target, anchor in found]


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []
