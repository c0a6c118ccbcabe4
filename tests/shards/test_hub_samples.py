"""A sample of a Hub data set, against a server that the test starts."""

import json
import os
import subprocess
import sys

import pyarrow.parquet
import pytest
from support.corpora import documents, place
from support.hub_server import serving_hub
from support.studies import one_stage_study

# The libraries read the Hub's address when they are imported, so this needs a process of its own.
PROGRAM = """
import json, pathlib, sys, datasets
# These two would ask other hosts.
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
from forklab.data.readers import hub
hub._FIRST_WAIT = hub._LONGEST_WAIT = 0.01
from support.corpora import prepare, stored_texts
made = prepare(pathlib.Path(sys.argv[1]))
print(json.dumps([stored_texts(made, key) for key, node in made.nodes.items() if node.kind == "data"]))
"""
FILES, GROUPS, ROWS = 12, 24, 100


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (data := tmp_path_factory.mktemp("set") / "data").mkdir()
    (data.parent / "README.md").write_text(
        "---\nconfigs:\n- config_name: default\n  data_files:\n  - split: train\n    path: data/*\n---\n"
    )
    for shard in range(FILES):
        table = pyarrow.Table.from_pylist(documents(shard, (GROUPS - shard % 3) * ROWS, words=40))
        pyarrow.parquet.write_table(
            table, data / f"{shard:02}.parquet", row_group_size=ROWS, compression="none"
        )
    return data.parent


def run(tmp_path, folder, data, tokens, refusals=()):
    stage = {"kind": "pretrain", "data": dict.fromkeys(data, 1), "tokens": tokens, "seq_len": 100}
    evals = {"loss": {"kind": "loss", "data": "safety"}}
    study = one_stage_study(tmp_path, stage, base={"tokenizer": {"data": "web"}}, data=data, evals=evals)
    with serving_hub({"datasets/lab/web": {"main": folder}}) as server:
        server.refusals = iter(refusals)
        own = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
        own |= {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "made-up", "PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, study], env=os.environ | own, capture_output=True
        )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout), server


@pytest.mark.slow
def test_a_hub_source_is_sampled_from_all_over_unless_the_head_is_asked_for(tmp_path, folder):
    data = {"drawn": {"hub": "lab/web"}, "head": {"hub": "lab/web", "sample": "head"}}
    # The plan's request for the data set's info is refused once, and then the first node's twice.
    (drawn, head), server = run(tmp_path, folder, data, 30_000, [True, False, False, True, True])
    assert next(server.refusals, None) is None
    assert len({place(text)[0] for text in drawn}) > 8
    assert [place(text) for text in head] == [(0, row) for row in range(len(head))]


@pytest.mark.slow
def test_a_sample_and_its_search_fetch_little_more_than_the_row_groups_in_use(tmp_path, folder):
    (texts,), server = run(tmp_path, folder, {"drawn": {"hub": "lab/web"}}, 2_500_000)
    stored = sum(file.stat().st_size for file in folder.glob("data/*"))
    rows = sum(pyarrow.parquet.read_metadata(file).num_rows for file in folder.glob("data/*"))
    sent = [size for name, size in server.sent if name.endswith(".parquet")]
    assert len(set(texts)) == len(texts) < rows / 2
    assert sum(sent) < 1.3 * stored * len(texts) / rows
    assert len(server.requests) < 1.1 * len(texts) / ROWS + FILES + 20
