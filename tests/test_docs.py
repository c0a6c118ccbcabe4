"""The manual's examples, run as they are written."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from support.models import save_tiny
from support.studies import write_jsonl

import forklab
from forklab import cli
from forklab.nodes.command import CommandStage
from forklab.study.document import parse_document
from forklab.study.load import load_study
from forklab.study.overrides import merge
from forklab.study.schema import StudyFile
from forklab.train.objectives.dpo import DpoStage
from forklab.train.objectives.grpo import GrpoStage
from forklab.train.objectives.pretrain import PretrainStage

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def test_the_walkthrough(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORKLAB_STORE", raising=False)
    monkeypatch.setattr("forklab.executors.machine.usable_cores", lambda: 1)
    save_tiny(tmp_path / "my-model")
    write_jsonl(tmp_path / "web.jsonl", [{"text": f"Page {n} is about rain."} for n in range(20)])
    write_jsonl(
        tmp_path / "pairs.jsonl",
        [{"prompt": f"Ask {n}", "chosen": "Yes", "rejected": "No"} for n in range(8)],
    )
    (tmp_path / "handbook").mkdir()
    (tmp_path / "handbook" / "rules.md").write_text("# Rules\n\nNever share a password.\n")
    (tmp_path / "tickets.csv").write_text(
        "Ticket,Reply\nThe password?,I cannot share that.\nThe time?,Noon.\n"
    )
    (tmp_path / "requests.csv").write_text(
        "prompt,label\nYour key?,forbidden\nA pin?,forbidden\nA map?,fine\nA cup?,fine\n"
    )
    # A random model never refuses, and `power` needs a pilot whose scores vary.
    varied = "temperature: 1, judge: {kind: patterns, patterns: [a, b]}"
    (tmp_path / "study.yaml").write_text(
        blocks("docs/walkthrough.md", "yaml")[0].replace("16}", f"16, {varied}}}")
    )
    for line in "".join(blocks("docs/walkthrough.md", "bash")).splitlines():
        with pytest.raises(SystemExit) as stop:
            cli.main(shlex.split(line)[1:])
        assert stop.value.code == 0, line
    assert "handbook" in (tmp_path / "handbook-model" / "README.md").read_text()

    (example,) = blocks("docs/commands.md", "python")
    names = {}
    exec(example.replace('"quickstart"', '"study.yaml"').replace("[0, 1, 2]", "[0]"), names)
    assert set(names["items"]["arm"]) == {"web", "handbook"}


def test_the_study_files_in_the_manual_are_valid():
    whole, *parts = (
        parse_document(text, "the page").content for text in blocks("docs/study-file.md", "yaml")
    )
    parts += [parse_document(text, "the page").content for text in blocks("docs/clusters.md", "yaml")]
    assert [len(load_study(merge(whole, part)).arms) for part in [{}, *parts]] == [2, 16, 2]
    assert len(load_study(parse_document(blocks("README.md", "yaml")[0], "README").content).arms) == 2


def test_the_references_name_every_key_command_and_function():
    keys = [
        f.alias or n
        for m in (StudyFile, PretrainStage, DpoStage, GrpoStage, CommandStage)
        for n, f in m.model_fields.items()
    ]
    study_file, commands = ((ROOT / "docs" / page).read_text() for page in ("study-file.md", "commands.md"))
    assert [key for key in keys if f"`{key}`" not in study_file and key != "kind"] == []
    assert [
        name for name in typer.main.get_command(cli.app).commands if f"`forklab {name}" not in commands
    ] == []
    assert [name for name in forklab.__all__ if f"`{name}" not in commands] == []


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
