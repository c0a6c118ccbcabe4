"""Weights that studies share, and disks that cannot be written."""

import errno
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.studies import run_tiny, tiny_study

import forklab
from forklab.cli import main
from forklab.planning.estimate import study_cost
from forklab.planning.looks import largest_plan
from forklab.planning.plan_view import disk_warning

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

    # The folder's own stages are run with `keep: final`, so now neither output keeps them.
    run_tiny(study, set={"keep": "final"})
    with pytest.raises(forklab.InputError, match=r"--set stages\.window\.keep=true"):
        exported(tmp_path, "third")
    again = run_tiny(study, set={"keep": "final", "stages.window.keep": True})
    assert [node.stage for node in again.nodes if not node.cached] == ["window"]
    assert exported(tmp_path, "third") == weights


def store_command(study, *words):
    with pytest.raises(SystemExit, match="0"):
        main(["store", *map(str, words), "--store", str(study.parent / "store")])


def has_weights(results):
    return [(Path(node.path) / "model.safetensors").exists() for node in results.nodes]


def test_a_run_stays_through_renaming_and_replacing_until_it_is_released(tmp_path, capsys):
    study, out = tiny_study(tmp_path, PLAIN), tmp_path / "out"
    paper = run_tiny(study)
    out.rename(tmp_path / "paper")
    real = run_tiny(study, set={"dpo.steps": 3, "keep": "final"})
    quick = run_tiny(study, set={"dpo.steps": 1, "keep": "final"})
    store_command(study, "gc")
    assert "were moved or deleted" in capsys.readouterr().err
    assert all(has_weights(paper)) and has_weights(real)[-1] and has_weights(quick)[-1]
    assert forklab.rebuild_report(out / "earlier/1").nodes == real.nodes

    store_command(study, "release", tmp_path / "paper")
    store_command(study, "gc")
    assert not any(has_weights(paper)) and has_weights(real) == has_weights(quick) == [False, False, True]
    store_command(study, "release", out)
    store_command(study, "gc")
    assert has_weights(real)[-1] and not has_weights(quick)[-1]
    shutil.rmtree(out)
    store_command(study, "release", out)
    store_command(study, "gc")
    assert not list(tmp_path.glob("store/nodes/*"))


def test_the_disk_is_checked_for_the_last_look_and_the_named_setting_fits(tmp_path, monkeypatch):
    study = tiny_study(tmp_path, until={"max_seeds": 40})

    def planned(**settings):
        return forklab.plan(study, store=tmp_path / "store", set=settings)

    def warning(free, **settings):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
        return str(disk_warning(largest_plan(planned(**settings))) or "")

    first, last = study_cost(planned()).disk, study_cost(largest_plan(planned())).disk
    assert not warning(last)
    assert "at 40 seeds" in warning(last - 1) and "With `keep: final` it needs" in warning(last - 1)
    seeds = int(re.search(r"until.max_seeds: (\d+)", warning(first))[1])
    assert not warning(first, keep="final", **{"until.max_seeds": seeds})
    assert warning(first, keep="final", **{"until.max_seeds": 2 * seeds})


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
