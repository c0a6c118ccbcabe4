import os
import shlex
import zipfile
from dataclasses import replace

import pytest
from support.models import save_tiny
from support.studies import one_stage_study, run_tiny

import forklab
from forklab.cli import main
from forklab.redaction import hide_secrets, redact, redact_output, redact_words, secrets_in
from forklab.report.archive import read_records, write_records

SECRETS = [
    "--token=S3CRET",
    "--hf-token S3CRET",
    "--hub_token 'two S3CRET'",
    "--api-key S3CRET",
    "--apiKey=S3CRET",
    "--password 'a,b&S3CRET'",
    "env HF_TOKEN=S3CRET",
    "env WANDB_API_KEY=S3CRET AWS_SECRET_ACCESS_KEY=S3CRET",
    "hub.client_secret=S3CRET",
    "https://me:S3CRET@example.org/a",
    "--repo=https://S3CRET@example.org/a",
    "postgres://me:a/S3CRET@example.org/a",
    "'https://example.org/a?x=1&sig=S3CRET'",
    "hf_S3CRETabcdefghijklmnopqrstuvwxyzAB",
    "--x=sk-proj-S3CRET_abcdefghijkl",
    "-H 'Authorization: Bearer S3CRET'",
    "-H 'X-Api-Key: S3CRET'",
    "-u me:S3CRET",
    """--config '{"api_key": "S3CRET", "lr": 1}'""",
    """sh -c 'HF_TOKEN=S3CRET python a.py --token "a S3CRET"'""",
]


@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_is_hidden_and_the_words_around_it_stay(secret):
    line = f"train.sh {secret} --lr 3"
    words = shlex.split(line)
    for shown in (" ".join(redact_words(words)), redact(line)):
        assert "S3CRET" not in shown and shown.startswith("train.sh ") and shown.endswith(" --lr 3")
    assert redact_words(redact_words(words)) == redact_words(words)


def test_ordinary_settings_stay():
    line = (
        "hf_train.py --max-tokens 5 --tokenizer gpt2 --eos-token </s> --pad_token=x --pad_token_id 0 "
        "--text-key body --use-auth-token --token-budget 9 --task task-arithmetic --hf_checkpoint a -u b.py "
        "https://example.org:80/model@main --api-key-env NAME"
    )
    assert redact_words(line.split()) == line.split() and redact(line) == line


def test_output_loses_a_secret_that_stands_without_its_name():
    words = ["a.sh", "--token", "S3CRET", "https://me:0THER@example.org"]
    assert redact_output("refused S3CRET and 0THER", words) == "refused REDACTED and REDACTED"


def test_swept_commands_that_differ_only_in_a_hidden_value_stay_apart(tmp_path):
    sweep = {"only.run": ["true --token a", "true --token b"]}
    study = one_stage_study(tmp_path, {"kind": "command", "run": "true"}, sweep=sweep)
    arms = forklab.plan(study, store=tmp_path / "store").study.arms
    assert {arm.name: arm.recipe.stages["only"].run[-1] for arm in arms} == {
        "main[run=true --token REDACTED (1)]": "a",
        "main[run=true --token REDACTED (2)]": "b",
    }


def everything_in(folder):
    files = [path.read_bytes() + path.name.encode() for path in folder.rglob("*") if path.is_file()]
    archives = [zipfile.ZipFile(path) for path in folder.glob("*.zip")]
    return b"".join([*files, *(archive.read(name) for archive in archives for name in archive.namelist())])


def test_no_output_shows_a_commands_secret(tmp_path, capsys, monkeypatch):
    save_tiny(tmp_path / "model")
    (tmp_path / "a.sh").write_text('echo "$4"; [ "$4" = S3CRET1 ] && cp "$1"/* "$2"/')
    runs = [f"sh a.sh {{input}} {{output}} --api-key S3CRET{n} --n {n}" for n in (1, 2)]
    arms = {"good": {}, "bad": {"only": {"run": runs[1]}}}
    study = one_stage_study(tmp_path, {"kind": "command", "run": runs[0]}, base="model", arms=arms)
    monkeypatch.setattr("sys.argv", ["forklab", "run", "--set", f"only.run={runs[0]}"])
    assert "status 1" in run_tiny(study).failures[0].message
    for more in ([], ["--set", f"sweep={{only.run: ['{runs[0]}', '{runs[1]}']}}"]):
        with pytest.raises(SystemExit):
            main(["plan", str(study), "--store", str(tmp_path / "store"), *more])
        shown = capsys.readouterr().out
        assert "--api-key REDACTED" in shown and "S3CRET" not in shown
    assert b"REDACTED" in everything_in(tmp_path / "out") and b"S3CRET" not in everything_in(tmp_path / "out")

    assert b"S3CRET" not in everything_in(tmp_path / "store")
    assert [log.read_text() for log in tmp_path.glob("store/work/*/command.log")] == ["REDACTED\n"]

    # The release wrote the words into its records as they were.
    records = read_records(tmp_path / "out")
    good, bad = records.design.arms
    good = replace(good, stages=(replace(good.stages[0], settings={"run": runs[0].split()}),))
    bad = replace(bad, differences=(replace(bad.differences[0], value=", ".join(runs[1].split())),))
    write_records(replace(records, design=replace(records.design, arms=(good, bad))), tmp_path / "out")
    card = (forklab.export(tmp_path / "out", tmp_path / "copy", arm="good") / "README.md").read_text()
    assert "REDACTED" in card and "S3CRET" not in card
    forklab.rebuild_report(tmp_path / "out")
    assert b"S3CRET" not in everything_in(tmp_path / "out")


def test_a_slurm_job_gets_its_secret_although_no_file_holds_it(tmp_path, monkeypatch):
    from support.cluster import Cluster

    monkeypatch.setattr("os.environ", dict(os.environ))
    cluster = Cluster(monkeypatch)
    monkeypatch.setattr("shutil.which", lambda program: program in ("sh", "sbatch", "srun", "squeue"))
    save_tiny(tmp_path / "model")
    (tmp_path / "a.sh").write_text('[ "$4$MY_TOKEN" = S3CRET1S3CRET2 ] && cp "$1"/* "$2"/')
    stage = {"kind": "command", "run": "sh a.sh {input} {output} --api-key S3CRET1"}
    study = one_stage_study(
        tmp_path, stage, base="model", resources={"slurm": {"export": "MY_TOKEN=S3CRET2"}}
    )
    assert run_tiny(study, executor="slurm").failures == ()
    assert "--export=MY_TOKEN,FORKLAB_SECRET_" in cluster.scripts[0]
    assert b"S3CRET" not in everything_in(tmp_path / "store")


@pytest.mark.parametrize("echo", ["/v1?code=a%2Fb+c1&v=1", "code a/b c1 is wrong", "?v=1&code=a%2Fb%20c1"])
def test_a_query_is_hidden_however_a_server_echoes_it(echo):
    shown = hide_secrets(f"HTTP 401 {echo}", secrets_in(["http://localhost/v1?code=a%2Fb+c1&v=1"]))
    assert shown.startswith("HTTP 401") and "c1" not in shown
