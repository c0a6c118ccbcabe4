"""Writes the fixtures in this folder. It only makes sense with the release's code, commit 244468a:

PYTHONPATH=RELEASE/src:tests python tests/release/write_fixtures.py
"""

import contextlib
import json
import pickle
import tempfile
import zipfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

from release.node_keys import HERE, node_keys, unpack
from support.filters import prose

import forklab
from forklab.runner.slurm_job import RunBundle
from forklab.train.resume import Checkpoints

SAMPLE = [document.text for document in prose(40, seed=1)]


def write_filter():
    fitted = forklab.fit_filter(prose(300, 0), Path("filter"), 0.2)
    write_zip("filter.zip", Path("filter"), ["*"])
    write_json("filter-reasons.json", dict(zip(SAMPLE, fitted.reasons(SAMPLE), strict=True)))


def write_results():
    forklab.run(HERE / "studies/every-kind.yaml", out="out", store="kinds", jobs=1, quiet=True)
    write_zip("results.zip", Path("out"), ["records.zip", "results.json", "items.csv"])


def write_store():
    """A store whose last stage stopped after its second save, and the Slurm job that would finish it."""
    study, save = HERE / "studies/half-finished.yaml", Checkpoints.save

    def save_and_stop(self, state, log):
        save(self, state, log)
        if len(log) == 4:
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoints, "save", save_and_stop), contextlib.suppress(KeyboardInterrupt):
        forklab.run(study, out="half", store="store", jobs=1, quiet=True)
    nodes = forklab.plan(study, store="store").pending.values()
    jobs = [{"node": asdict(node), "store": "store", "folder": ".", "threads": 1} for node in nodes]
    Path("store/jobs.json").write_text(json.dumps(jobs))
    Path("store/job.pkl").write_bytes(pickle.dumps(RunBundle()))
    write_zip("store.zip", Path("store"), ["store.json", "job*", "nodes/**/*", "work/**/*"])


def write_zip(name, folder, patterns):
    with zipfile.ZipFile(HERE / name, "w", zipfile.ZIP_LZMA) as archive:
        for path in sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file()):
            archive.write(path, path.relative_to(folder))


def write_json(name, content):
    (HERE / name).write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_filter()
        studies = sorted(unpack(Path("copy")).glob("studies/*.yaml"))
        write_json("keys.json", {study.stem: node_keys(study, "keys") for study in studies})
        write_store()
        write_results()
