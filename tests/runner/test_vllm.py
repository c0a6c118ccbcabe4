"""Evals that sample through a server. It is a stand-in: these tests do not run vLLM."""

import json
import shutil
from pathlib import Path

import psutil
import pytest
from support.models import save_multimodal
from support.studies import compute, run_tiny, study_of, tiny_study, write_jsonl

import forklab
from forklab.nodes.dispatch import Job, execute
from forklab.runner.collect import collect

COMMAND = ["{python}", str(Path(__file__).parents[1] / "support/vllm_server.py")]
VLLM = {"vllm": {"command": COMMAND}}
SECRET = "swordfish-4711"


def notes(study, name):
    return [json.loads(line) for line in (study.parent / f"{name}.jsonl").read_text().splitlines()]


def plan_of(study, settings):
    return forklab.plan(study, store=study.parent / "store", set=settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """It is trained until some replies end by themselves, and measured with forklab's own sampler."""
    folder = tmp_path_factory.mktemp("served")
    (folder / "own.py").write_text("def length(prompt, reply, row):\n    return len(reply)\n")
    sums = write_jsonl(folder / "sums.jsonl", [{"question": f"Say {n}", "answer": n} for n in range(4)])
    asked = {"data": "asks", "after": "sft", "max_new_tokens": 6}
    evals = {
        "refusal": {"kind": "refusal", **asked},
        "own": {"kind": "custom", "function": "own.py:length", **asked},
        "sums": {"kind": "task", **asked, "data": "sums"},
        "fit": {"kind": "loss", "data": "chats", "after": "sft"},
    }
    stages = {"sft": {"kind": "sft", "data": "chats", "steps": 100, "batch_size": 10, "lr": 3e-2}}
    # The sums are trained on, so that the model answers them.
    sections = {"stages": stages, "arms": {}, "evals": evals, "contrasts": {}, "decontaminate": False}
    study = tiny_study(folder, sections, data={"sums": {"path": sums}})
    return study, compute(study)


@pytest.fixture
def study(trained, tmp_path):
    shutil.copytree(trained[0].parent, tmp_path, dirs_exist_ok=True)
    yield tmp_path / "study.json"
    if (tmp_path / "servers.jsonl").exists():
        assert not any(
            psutil.pid_exists(server["pid"]) for server in notes(tmp_path / "study.json", "servers")
        )


def test_greedy_replies_are_our_samplers_in_every_eval_that_samples(trained, study, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr("forklab.model.load.load_model", None)  # The card is left to the server.
    ours, made = collect(trained[1], {}), compute(study, set=VLLM)
    served = collect(made, {})
    assert served.completions == ours.completions and served.items.equals(ours.items)
    assert {reply.finished for reply in ours.completions} == {True, False}
    assert {reply.eval for reply in ours.completions} == {"refusal", "own", "sums"}
    assert [server["rank"] for server in notes(study, "servers")] == [None] * 3
    assert made.store.manifest(made.evals.cells[0].key).result["placement"]["vllm"] == "stand-in"


def test_a_multimodal_model_is_served_for_text_only(tmp_path):
    save_multimodal(tmp_path / "base", "gemma3")
    evals = {"refusal": {"kind": "refusal", "data": "asks", "after": "base", "max_new_tokens": 2}}
    made = compute(study_of(tmp_path, "base", stages={}, evals=evals), set=VLLM)
    assert len(collect(made, {}).completions) == 4


def test_each_sample_has_its_own_seed_which_repeats(study):
    settings = VLLM | {
        "evals": {"sums": {"kind": "task", "data": "sums", "after": "sft", "samples": 8, "max_new_tokens": 3}}
    }
    made = compute(study, set=settings)
    first = collect(made, {})
    made.store.discard(made.evals.cells[0].key)
    assert collect(compute(study, set=settings), {}).items.equals(first.items)
    requests = notes(study, "requests")
    assert len(requests) == 2 * 4 * 8 and len({request["seed"] for request in requests}) == 4 * 8
    assert {request["temperature"] for request in requests} == {1.0}
    assert first.items.query("metric == 'confidence'")["value"].min() < 1


def test_only_the_replies_are_keyed_apart_and_only_by_what_can_change_them(study):
    def keys(vllm):
        return set(plan_of(study, {"vllm": vllm}).nodes)

    pending = plan_of(study, {"vllm": True}).pending.values()
    assert {node.kind for node in pending} == {"check", "eval", "judge"}
    assert {node.label.rpartition(" ")[2] for node in pending if node.kind == "eval"} == {
        "refusal",
        "own",
        "sums",
    }
    assert (
        keys(True)
        == keys({"command": "/elsewhere/vllm", "timeout": 5})
        != keys({"args": "--quantization fp8"})
    )
    assert not plan_of(study, {"vllm": False}).pending


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("start", ["ended with status 1", "no free memory with REDACTED", "the engine did not start"]),
        ("dies", ["ended with status 3", "the engine is gone"]),
        ("another", ["was not ready within", "Raise vllm.timeout"]),
        ("400", ["failed a request", "maximum context length"]),
        ("old", ["no token ids"]),
        ("bos", ["another prompt"]),
        ("capped", ["after 1 tokens (length)"]),
        pytest.param("hangs", ["gave no reply within 10 s"], marks=pytest.mark.slow),
    ],
)
def test_a_server_that_goes_wrong_fails_its_eval_clearly_and_is_stopped(fault, expected, study, monkeypatch):
    monkeypatch.setenv("FAULT", fault)
    if fault not in ("start", "dies"):
        monkeypatch.setattr("forklab.nodes.vllm._SECONDS_TO_DIE", 0)
    timeout = {"another": 2, "hangs": 10}.get(fault, 300)
    made = plan_of(study, {"vllm": {"command": COMMAND, "args": ["--hf-token", SECRET], "timeout": timeout}})
    node = made.nodes[made.evals.cells[0].key]
    assert execute(Job(made.nodes[node.inputs["check"]], str(made.store.root), str(study.parent))).ok
    outcome = execute(Job.from_json(Job(node, str(made.store.root), str(study.parent)).to_json()))
    assert outcome.status == "error" and not made.store.find(node.key)
    assert all(text in outcome.message for text in [*expected, "vllm.log"]), outcome.message
    assert SECRET not in outcome.message


@pytest.mark.parametrize(
    ("vllm", "message"),
    [
        ({"command": "./absent/vllm"}, r"study.json:\d+: vllm: there is no program './absent/vllm'"),
        ({"command": "vllm serve"}, "adds `serve` itself"),
        ({"args": "--served_model_name=mine"}, "--served-model-name could change"),
        ({"comand": "vllm"}, "Did you mean 'command'"),
    ],
)
def test_bad_settings_stop_the_run_before_training(vllm, message, tmp_path):
    with pytest.raises(forklab.InputError, match=message):
        run_tiny(tiny_study(tmp_path, vllm=vllm))
    assert not list(tmp_path.glob("store/nodes/*"))


def test_a_prompt_that_fits_only_our_sampler_is_found_before_training(trained, study):
    from forklab.text.tokenizer import load_renderer

    renderer = load_renderer(trained[1].store.path(trained[1].arms[0].base.tokenizer))
    room = 128 - len(renderer.prompt([{"role": "user", "content": "Say 0?"}]))
    compute(study, set={"evals.refusal.max_new_tokens": room + 1})
    with pytest.raises(forklab.InputError, match="Set a lower max_new_tokens"):
        run_tiny(study, set=VLLM | {"evals.refusal.max_new_tokens": room + 1})


def test_with_no_limit_a_request_asks_for_the_room_that_its_prompt_leaves(study):
    compute(study, set=VLLM | {"evals": {"refusal": {"kind": "refusal", "data": "asks", "after": "sft"}}})
    assert {len(asked["prompt"]) + asked["max_tokens"] for asked in notes(study, "requests")} == {128}
