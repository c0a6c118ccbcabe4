"""Weights that studies share, and disks that cannot be written."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from support.studies import run_tiny, tiny_study

import forklab
from forklab.cli import main

PLAIN = {"arms": {}, "evals": {}, "contrasts": {}}


def exported(folder, name):
    copy = forklab.export(folder / "out", folder / name, arm="main", stage="window")
    return (copy / "model.safetensors").read_bytes()


def test_weights_stay_while_an_output_keeps_them_and_are_trained_again_on_demand(tmp_path):
    study = tiny_study(tmp_path, PLAIN)
    run_tiny(study)
    weights = exported(tmp_path, "first")
    run_tiny(study, out=tmp_path / "other", set={"keep": "final", "sft.steps": 1})
    assert exported(tmp_path, "second") == weights

    # Now neither output keeps them.
    run_tiny(study, set={"keep": "final", "sft.steps": 2})
    with pytest.raises(forklab.InputError, match=r"--set stages\.window\.keep=true"):
        exported(tmp_path, "third")
    again = run_tiny(study, set={"keep": "final", "sft.steps": 2, "stages.window.keep": True})
    assert [node.stage for node in again.nodes if not node.cached] == ["window"]
    assert exported(tmp_path, "third") == weights


@pytest.fixture
def refuse_writes(monkeypatch):
    """Makes writing under a folder fail as a disk would. Permissions would not stop root."""

    def refuse(folder, number):
        def guard(module, name, writes):
            original = getattr(module, name)

            def guarded(path, *arguments, **options):
                inside = isinstance(path, str | Path) and Path(path).is_relative_to(folder)
                if inside and writes(path, *arguments, **options):
                    raise OSError(number, os.strerror(number), str(path))
                return original(path, *arguments, **options)

            monkeypatch.setattr(module, name, guarded)

        guard(os, "open", lambda _, flags, *__, **___: flags & (os.O_WRONLY | os.O_RDWR))
        guard(os, "mkdir", lambda path, *_, **__: not Path(path).exists())
        guard(Path, "open", lambda _, mode="r", *__, **___: "r" not in mode)

    return refuse


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = tiny_study(tmp_path_factory.mktemp("finished"), PLAIN)
    run_tiny(study)
    return study.parent


@pytest.fixture
def study(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy") / "study.json"


@pytest.mark.parametrize(
    ("number", "advice"), [(errno.EROFS, "read-only.*--store"), (errno.ENOSPC, "store gc")]
)
def test_a_store_that_cannot_be_written_serves_what_it_has(study, refuse_writes, number, advice):
    refuse_writes(study.parent / "store", number)
    assert [node.cached for node in run_tiny(study).nodes] == [True] * 3
    with pytest.raises(forklab.InputError, match=f"1 node .*{advice}"):
        run_tiny(study, set={"dpo.lr": 0.5})


@pytest.mark.parametrize("number", [errno.EROFS, errno.EACCES, errno.ENOSPC, errno.EDQUOT])
def test_an_output_folder_that_cannot_be_written_is_found_before_training(study, refuse_writes, number):
    refuse_writes(study.parent / "out", number)
    with pytest.raises(forklab.InputError, match="name another folder with --out"):
        run_tiny(study, set={"dpo.lr": 0.5})
    assert forklab.plan(study, store=study.parent / "store", set={"dpo.lr": 0.5}).pending


def test_a_disk_that_fills_up_under_the_report_gets_advice(study, refuse_writes, capsys):
    shutil.rmtree(study.parent / "out/tables")
    refuse_writes(study.parent / "out/tables", errno.ENOSPC)
    with pytest.raises(forklab.NodeError, match=r"is full.*--out.*nothing will be trained again"):
        run_tiny(study)
    with pytest.raises(SystemExit, match="1"):
        main(["report", str(study.parent / "out")])
    message = capsys.readouterr().err
    assert "Free some space" in message and "Errno" not in message
