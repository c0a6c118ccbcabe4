"""W&B and TensorBoard, read back from what they wrote. W&B itself only ever runs offline."""

import asyncio
import json
import os
import shutil
import struct
import subprocess
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console
from support.studies import compute, run_tiny, step_log, tiny_study, write_jsonl

import forklab
from forklab.runner.trackers import Feed
from forklab.runner.tracking import open_trackers, tracking

SECRET = "swordfish-4711"
QUIET = Console(quiet=True)


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb-home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(home))
        yield
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


def wandb_records(file):
    """A .wandb file is a LevelDB log after a header of 7 bytes: blocks of 32 KiB that hold fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := 32768 - at % 32768) < 7:
            at += left
            continue
        _, size, part = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):  # A whole record, or its last fragment.
            yield Record.FromString(whole)
            whole = b""


def wandb_runs(out):
    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    runs = []
    for file in sorted(out.glob("wandb/offline-run-*/*.wandb")):
        run = SimpleNamespace(config={}, rows=[], axes={})
        for record in wandb_records(file):
            run.config |= values(record.config.update)
            if record.HasField("run"):
                run.head = record.run
            if record.HasField("history"):
                run.rows.append(values(record.history.item))
            if record.HasField("metric"):
                run.axes[record.metric.glob_name] = record.metric.step_metric
            if record.HasField("exit"):
                run.status = record.exit.exit_code
        runs.append(run)
    return runs


def curve(run, stage, name):
    return [(row[f"{stage}/step"], row[f"{stage}/{name}"]) for row in run.rows if f"{stage}/{name}" in row]


def expected_curve(results, arm, seed):
    means = {m.stage: m.value for m in results.metrics if (m.arm, m.seed, m.metric) == (arm, seed, "loss")}
    return [(0, means["sft@0"]), (2, means["sft@2"]), (3, means["sft"])], means["base"]


def track(made, out):
    with tracking(open_trackers(made.study, out, QUIET), made):
        pass


@pytest.fixture(scope="module")
def finished(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("tracked")
    # One chat is there three times, so that the mean over clusters differs from the mean over items.
    held = [{"prompt": f"Say {n}", "completion": "No." * n} for n in (1, 1, 1, 2, 9)]
    loss = {"kind": "loss", "data": "held", "after": ["base", "sft"], "every": {"sft": 2}}
    study = tiny_study(
        folder,
        {"evals": {"fit": loss}, "contrasts": {}, "arms": {"web": {}, "less": {"dpo": {"skip": True}}}},
        seeds=[0, 1],
        wandb=True,
        tensorboard=True,
        data={
            "held": {"path": write_jsonl(folder / "held.jsonl", held)},
            "unused": {"url": f"http://me:{SECRET}@127.0.0.1/rows.jsonl?token={SECRET}"},
        },
    )

    async def in_a_running_loop():
        return run_tiny(study)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forklab.runner.tracking._SECONDS_BETWEEN_COPIES", 0.2)
        patch.setattr(sys, "argv", ["forklab", "run", "--set", f"api_key={SECRET}"])
        return study, asyncio.run(in_a_running_loop())


@pytest.fixture
def copy(finished, tmp_path):
    """The study and its warm store, for a test to change."""
    shutil.copytree(finished[0].parent, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("out"))
    return tmp_path / "study.json"


def test_wandb_has_each_arm_and_seed_with_its_steps_and_scores(finished):
    study, results = finished
    made, runs = forklab.plan(study, store=study.parent / "store"), wandb_runs(study.parent / "out")
    assert sorted(run.head.display_name for run in runs) == [
        f"{a}/seed {s}" for a in ("less", "web") for s in (0, 1)
    ]
    for run in runs:
        arm, seed = run.config["arm"], run.config["seed"]
        assert (run.head.project, run.head.run_group, run.head.job_type) == ("forklab", "tiny", arm)
        assert (run.config["stages"]["sft"]["lr"], run.axes["sft/*"], run.status) == (1e-2, "sft/step", 0)
        for stage in ("window", "sft", "dpo"):
            log = [] if (arm, stage) == ("less", "dpo") else step_log(made, stage, seed=seed)
            assert curve(run, stage, "loss") == [(entry["step"], entry["loss"]) for entry in log]
        during, base = expected_curve(results, arm, seed)
        assert curve(run, "sft", "eval/fit/loss") == during and curve(run, "base", "eval/fit/loss") == [
            (0, base)
        ]


def test_tensorboard_has_the_scores_beside_the_steps(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    study, results = finished
    events = EventAccumulator(str(study.parent / "out/tensorboard/web_seed_1_sft")).Reload()
    steps, values = zip(*expected_curve(results, "web", 1)[0], strict=True)
    assert tuple(event.step for event in events.Scalars("eval/fit/loss")) == steps
    assert [event.value for event in events.Scalars("eval/fit/loss")] == pytest.approx(values)
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3]


def test_no_file_of_wandb_holds_a_secret(finished):
    out = finished[0].parent / "out"
    assert wandb_runs(out)[0].config["data"]["unused"]["url"][0].startswith("http://REDACTED@")
    assert [p for p in (out / "wandb").rglob("*") if p.is_file() and SECRET.encode() in p.read_bytes()] == []


def test_a_second_run_sends_nothing_and_never_imports_torch(finished):
    folder = finished[0].parent
    script = "import sys, forklab; forklab.run('study.json', store='store', out='out')\n"
    script += "assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "W&B: nothing new to send" in done.stderr, done.stderr
    assert len(wandb_runs(folder / "out")) == 4


def test_another_eval_adds_to_a_run_and_another_recipe_starts_one(finished, copy):
    first = {run.head.display_name: run for run in wandb_runs(finished[0].parent / "out")}
    track(compute(copy, set={"seeds": [0], "dpo.lr": 0.5}), copy.parent / "changed")
    (changed,) = wandb_runs(copy.parent / "changed")  # The other arm skips that stage.
    assert changed.head.run_id != first["web/seed 0"].head.run_id and len(curve(changed, "sft", "loss")) == 3

    more = {"seeds": [0], "evals.more": {"kind": "loss", "data": "chats", "after": "dpo"}}
    track(compute(copy, set=more), copy.parent / "added")
    added = {run.head.display_name: run for run in wandb_runs(copy.parent / "added")}
    for name, steps in (("web/seed 0", 2), ("less/seed 0", 0)):
        assert added[name].head.run_id == first[name].head.run_id
        assert [step for step, _ in curve(added[name], "dpo", "eval/more/loss")] == [steps]
        assert not curve(added[name], "sft", "loss") and added[name].rows[0]["_step"] == len(first[name].rows)


def test_an_interrupted_stage_is_sent_as_it_goes_and_no_step_twice(copy):
    shutil.rmtree(copy.parent / "store/memos")
    options = {"store": copy.parent / "store", "set": {"seeds": [0]}}
    whole = forklab.plan(copy, **options)
    key, log = whole.arms[0].checkpoints[0]["dpo"], step_log(whole, "dpo")
    whole.store.path(key).rename(copy.parent / "aside")
    whole.store.work(key).mkdir()
    (whole.store.work(key) / "log.jsonl").write_text(json.dumps(log[0]) + '\n{"step": 2, "lo')
    made = forklab.plan(copy, **options)
    tracker = open_trackers(made.study, copy.parent / "first", QUIET)[-1]
    tracker.start(Feed(made))
    tracker.send([], last=False)
    tracker.stop()
    (copy.parent / "aside").rename(whole.store.path(key))
    track(forklab.plan(copy, **options), copy.parent / "second")
    parts = [
        r for out in ("first", "second") for r in wandb_runs(copy.parent / out) if r.config["arm"] == "web"
    ]
    assert [curve(run, "dpo", "loss") for run in parts] == [[(e["step"], e["loss"])] for e in log]
    assert [run.status for run in parts] == [1, 0] and parts[0].head.run_id == parts[1].head.run_id


def test_a_score_waits_for_the_earlier_ones_of_its_curve(copy):
    made = forklab.plan(copy, store=copy.parent / "store")
    made.store.discard(next(c.key for c in made.evals.cells if (c.seed, c.stage) == (0, "sft@2")))
    feed = Feed(made)
    for last, steps in ((False, [0]), (True, [3])):
        scores = [s for s in feed.new_scores(last) if (s.arm, s.seed, s.tag) == ("web", 0, "eval/fit/loss")]
        assert [score.step for score in scores if score.stage == "sft"] == steps


def mock_wandb(**members):
    settings = SimpleNamespace(mode="online", project=None, entity=None, base_url="mock")
    return SimpleNamespace(
        setup=lambda: SimpleNamespace(settings=settings), run=None, Settings=dict, **members
    )


def refuse(**_):
    raise RuntimeError(f"refused api_key={SECRET}")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, r"pip install '\.\[wandb\]'"),
        (mock_wandb(login=lambda **_: False), "not logged in.*wandb login"),
        (mock_wandb(login=refuse), "refused api_key=REDACTED\n.*WANDB_MODE=offline"),
    ],
)
def test_a_missing_package_or_login_stops_the_run_before_training(module, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", module)
    with pytest.raises(forklab.InputError, match=message):
        run_tiny(tiny_study(tmp_path, wandb=True))
    assert not list(tmp_path.glob("store/nodes/*"))


def test_trackers_that_fail_later_cost_only_a_warning(finished, copy, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", mock_wandb(login=lambda **_: True, init=refuse))
    monkeypatch.setattr("forklab.report.output.SECTIONS", [])  # Figures take most of a report's time.
    (copy.parent / "out").mkdir()
    (copy.parent / "out/tensorboard").write_text("a file in the folder's place")
    results = run_tiny(copy)
    assert results.metrics == finished[1].metrics and (copy.parent / "out/report.html").exists()
    assert [record.getMessage().split(" failed")[0] for record in caplog.records] == ["TensorBoard", "W&B"]
    assert SECRET not in caplog.text


def test_the_results_have_every_step_and_the_plan_a_short_summary(finished):
    study, results = finished
    made = forklab.plan(study, store=study.parent / "store")
    steps = results.frame("steps").query("arm == 'web' and seed == 1 and stage == 'sft'")
    assert steps["loss"].tolist() == [entry["loss"] for entry in step_log(made, "sft", seed=1)]
    assert repr(made) == f"Plan of tiny: 2 arms, 2 seeds; 0 of {len(made.nodes)} nodes to compute"
    stages = {f"s{n}": {"kind": "command", "run": ["{python}", f"<b>{n}"], "from": "base"} for n in range(40)}
    html = forklab.plan(
        study, store=study.parent / "store", set={f"stages.{n}": s for n, s in stages.items()}
    )._repr_html_()
    assert "&lt;b&gt;39" in html and "<b>" not in html and len(html.splitlines()) == 41
