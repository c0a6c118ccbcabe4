"""Writes what a release stored into the folder named after its commit. Run it with that release's code:

PYTHONPATH=CHECKOUT/src:tests python tests/release/write_fixtures.py COMMIT
"""

import contextlib
import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

from release.node_keys import HERE, unpack
from support.filters import prose, tiny_encoder

import forklab
from forklab.store.store import Store
from forklab.train.resume import Checkpoints

SAMPLE = [document.text for document in prose(40, seed=1)]
COMMIT = "0123456789" * 4
STREAMED = [{"prompt": f"Stream {number}", "completion": "Yes."} for number in range(4)]
STORE = ["store/store.json", "store/nodes/**/*", "store/work/**/*"]


def write_filter(folder):
    # Embeddings make it a filter of format 2, which 244468a did not have.
    options = {} if folder.name == "244468a" else {"embeddings": tiny_encoder(Path("encoder"))}
    fitted = forklab.fit_filter(prose(300, 0), Path("filter"), 0.2, **options)
    write_zip(folder / "filter.zip", Path("filter"), ["**/*"])
    reasons = dict(zip(SAMPLE, fitted.reasons(SAMPLE), strict=True))
    (folder / "filter-reasons.json").write_text(json.dumps(reasons, indent=1) + "\n")


def write_results(folder):
    forklab.run("copy/studies/every-kind.yaml", out="kinds", store="other", jobs=1, quiet=True)
    write_zip(folder / "results.zip", Path("kinds"), ["records.zip", "results.json", "items.csv"])


def write_store(folder):
    """A store with a finished study, that study's output folder, and a study that stopped halfway."""
    save = Checkpoints.save

    def save_and_stop(self, state, log):
        save(self, state, log)
        if len(log) == 4:
            raise KeyboardInterrupt

    Store("store").create()
    Store("store").remember(["dataset", "owner/name", COMMIT], COMMIT)
    with streaming():
        results = forklab.run("copy/studies/stored.yaml", out="out", store="store", jobs=1, quiet=True)
    assert not results.failures
    with mock.patch.object(Checkpoints, "save", save_and_stop), contextlib.suppress(KeyboardInterrupt):
        forklab.run("copy/studies/half-finished.yaml", out="half", store="store", jobs=1, quiet=True)
    write_zip(folder / "store.zip", Path(), [*STORE, "out/records.zip", "out/items.csv"])


def write_mixed_store(folder):
    """The nodes that a later release adds to the store of 244468a when it runs the study with a new rate."""
    zipfile.ZipFile(HERE / "244468a/store.zip").extractall("mixed")
    with contextlib.chdir("mixed"):
        before = {path.name for path in Path("store/nodes").iterdir()}
        study, changed = "../copy/studies/half-finished.yaml", {"dpo.lr": 0.5}
        forklab.run(study, set=changed, out="later", store="store", jobs=1, quiet=True)
        added = [f"{path}/*" for path in Path("store/nodes").iterdir() if path.name not in before]
        write_zip(folder / "added-to-244468a.zip", Path(), added)


@contextlib.contextmanager
def streaming():
    """Serves STREAMED as every data set on the Hub."""
    import datasets

    def load_dataset(*_, **__):
        return datasets.Dataset.from_list(STREAMED).to_iterable_dataset()

    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"), mock.patch("datasets.load_dataset", load_dataset):
        yield


def write_zip(path, folder, patterns):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:
        for file in sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file()):
            archive.write(file, file.relative_to(folder))


if __name__ == "__main__":
    release = HERE.absolute() / sys.argv[1]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        unpack(Path("copy"))
        for write in (write_filter, write_results, write_store):
            write(release)
        if release.name != "244468a":
            write_mixed_store(release)
