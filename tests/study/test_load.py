import json
import textwrap

import jsonschema
import pytest
from support.studies import tiny_study

from forklab.errors import InputError
from forklab.study.arms import differences
from forklab.study.document import parse_document, read_document
from forklab.study.load import bundled_studies, load_study
from forklab.study.overrides import parse_setting
from forklab.study.schema import json_schema

STUDY = textwrap.dedent("""\
    name: demo
    base: owner/model
    seeds: [0, 1]
    data:
      web: {path: web.jsonl}
      safety: {path: safety.jsonl}
      chats: {path: chats.jsonl}
    stages:
      window: {kind: pretrain, data: web, tokens: 64k, lr: 2e-4}
      sft: {kind: sft, data: {chats: 3, safety: 1}, steps: 10}
      rl: {kind: grpo, from: window, task: gcd, steps: 5}
    arms:
      web: {}
      safety: {window: {data: safety}}
    evals:
      refusal: {kind: refusal, data: chats, after: [sft, rl]}
    contrasts:
      protection: {kind: protection, eval: refusal, from: sft, to: rl}
    """)


@pytest.fixture
def load(tmp_path):
    def load(text=STUDY, *settings, null=False):
        (tmp_path / "s.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_study(tmp_path / "s.yaml", dict(map(parse_setting, settings)), null)

    return load


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds:", "seedz:", "s.yaml:3: seedz: unknown key. Did you mean 'seeds'"),
        ("steps: 10", "stpes: 10", "s.yaml:10: stages.sft.stpes: unknown key. Did you mean 'steps'"),
        (
            "path: web.jsonl",
            "path: web.jsonl, holdot: 1",
            "s.yaml:5: data.web.holdot: unknown key. Did you mean 'holdout'",
        ),
        ("path: web.jsonl", "pth: web.jsonl", "s.yaml:5: data.web: found pth"),
        (
            "{data: safety}}",
            "{dta: safety}}",
            "s.yaml:14: arms.safety.window.dta: unknown key. Did you mean 'data'",
        ),
        (
            "{data: safety}}",
            "{data: safty}}",
            "s.yaml:14: arms.safety.window.data: there is no source 'safty'. Did",
        ),
        ("{window: {", "{windw: {", "s.yaml:14: arms.safety.windw: there is no stage 'windw'"),
        ("kind: sft", "kind: stf", "s.yaml:10: stages.sft: unknown kind 'stf'"),
        ("from: window", "from: rl", "stages.rl.from: there is no earlier stage 'rl'"),
        ("64k", "64k, steps: 3", "s.yaml:9: stages.window: say how long"),
        ("64k", "64x", "stages.window.tokens: '64x' is not a whole count"),
        ("2e-4", "fast", "stages.window.lr: expected a valid number"),
        ("2e-4", ".nan", "stages.window.lr"),
        ("steps: 10", "steps: true", "stages.sft.steps: expected a number"),
        ("steps: 10", "steps: 10, shared: true", "follows 'window', which is not shared"),
        ("steps: 10", "steps: 10, steps: 20", "s.yaml:10: the key 'steps' appears twice"),
        ("stages:", "stages:\n  tuned: {kind: published, model: a/b}", "make it a base"),
        ("[0, 1]", "[0, 0]", "seeds: a seed is listed twice"),
        ("[0, 1]", "3", "seeds: expected a list"),
        ("[0, 1]", "[0, 1", "not valid YAML"),
        ("  web: {path", "\tweb: {path", "s.yaml:5: not valid YAML"),
        ("name: demo", "name:\xa0demo", "Line 1 has a no-break space"),
        ("demo", "../up", "name: '../up' cannot be a name"),
        ("  web: {}", "  ../up: {}", "'../up' cannot be a name"),
        ("demo", "!!python/object/apply:os.getcwd []", "is not allowed"),
        ("after: [sft, rl]", "after: [sft]", "'refusal' does not run after 'rl'"),
        ("eval: refusal", "eval: refusal, metric: los", "has no such metric"),
        ("refusal: {kind", "overall: {kind", "'overall' is reserved"),
        ("  web: {}", "  web: {data: {chats: {limit: 3}}}", "must be the same in all arms"),
        ("arms:", "control: wbe\narms:", "there is no arm 'wbe'"),
        ("arms:", "sweep: {sft.lrr: [1, 2]}\narms:", "s.yaml:12: sweep.sft.lrr: unknown key"),
        ("arms:", "sweep: {sft.lr: [1, 1]}\narms:", "each value once"),
        ("arms:", f"sweep: {{sft.lr: {[*range(99)]}, rl.lr: {[*range(99)]}}}\narms:", "19,602 arms"),
        ("demo", "[" * 5000, "nested more than 32"),
        ("demo", "&a [*a]", "aliases expand"),
        (STUDY, "", "is not a study"),
    ],
)
def test_bad_input_is_named_by_line_and_key(load, old, new, message):
    with pytest.raises(InputError) as caught:
        load(STUDY.replace(old, new, 1))
    assert message in str(caught.value)


def test_aliases_cannot_blow_up(load):
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))
    with pytest.raises(InputError, match="aliases expand"):
        load(bomb)


def test_yaml_scalars_are_read_as_meant():
    text = "a: [1e-5, 0.00001, 5.0e8, no, 010, 2025-01-02]\nb: &b {x: 1, y: 1}\nc: {<<: *b, y: 2}"
    content = parse_document(text, "f").content
    assert content["a"] == [1e-5, 1e-5, 5e8, "no", 10, "2025-01-02"]
    assert content["c"] == {"x": 1, "y": 2}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_study_as_windows_saves_it(load, encoding):
    text = STUDY + "description: café\n"
    assert load(text.replace("\n", "\r\n").encode(encoding)).file == load(text).file


def test_json_is_accepted(load):
    content = parse_document(STUDY + "description: 🍴", "f").content
    assert load(json.dumps(content, indent="\t")).file == load(STUDY + "description: 🍴").file


def test_overrides_merge_by_key_but_replace_data_and_the_budget(load):
    stage = (
        load(STUDY, "arms.safety.sft={data: {web: 1}, epochs: 2}", "sft.lr=1e-3").arms[1].recipe.stages["sft"]
    )
    assert (stage.sources(), stage.steps, stage.epochs, stage.lr) == (("web",), None, 2, 1e-3)


def test_another_base_model_does_not_inherit_the_revision(load):
    text = STUDY.replace("owner/model", "{model: owner/model, revision: early, tokens_seen: 49B}")
    later, other = (load(text, setting).file.base for setting in ("base.revision=late", "base=owner/other"))
    assert (later.revision, later.tokens_seen) == ("late", 49 * 10**9)
    assert (other.model, other.revision, other.tokens_seen) == ("owner/other", None, None)


@pytest.mark.parametrize("setting", ["stages.sft.lrr=1", "sft.lr=fast", "stages.stf.lr=1", "sedes=[1]", "lr"])
def test_a_bad_setting_is_blamed_and_not_the_file(load, setting):
    with pytest.raises(InputError, match=f"--set {setting.partition('=')[0]}"):
        load(STUDY, setting)


def test_a_sweep_gives_each_point_its_own_control(load):
    arms = load(
        STUDY + "sweep:\n  window.tokens: [1k, 10k]\n  fork: {early: {base: {revision: a}}, late: {}}"
    ).arms
    arm = arms[5]
    assert len(arms) == 8
    assert (arm.name, arm.control) == ("safety[tokens=10k,fork=early]", "web[tokens=10k,fork=early]")
    assert (arm.recipe.stages["window"].tokens, arm.recipe.base.revision) == (10_000, "a")
    assert arm.factor_values() == {"tokens": 10_000}
    assert list(differences(arm, arms[4])) == [("window", "data", "web", "safety")]


def test_a_changed_source_is_a_difference_in_the_stage_that_reads_it(load):
    control, arm = load(
        STUDY,
        "arms.safety={data: {web: {limit: 5}}, sft: {checkpoint_every: 2}}",
        "arms.safety.window.data=web",
    ).arms
    assert list(differences(arm, control)) == [("window", "data.web.limit", "none", "5")]


def test_a_stage_of_another_kind_differs_in_that_and_not_in_each_of_its_settings(load):
    control, arm = load(STUDY, "arms.safety={rl: {kind: published, model: a/b, from: window}}").arms
    assert [change[1] for change in differences(arm, control) if change[0] == "rl"] == ["kind", "data"]


def test_a_null_study_reshuffles_where_the_arms_differed(load):
    control, arm = load(null=True).arms
    assert list(differences(arm, control)) == [("window", "reshuffle", "0", "1")]


def test_bundled_studies_load_and_fit_the_json_schema():
    validator = jsonschema.Draft202012Validator(json_schema())
    for name, path in bundled_studies().items():
        assert load_study(name).file.name == name
        validator.validate(read_document(path, name).content)
    assert not validator.is_valid(parse_document(STUDY.replace("steps: 10", "stpes: 10"), "f").content)


def test_a_dotted_key_within_a_mix_changes_one_weight(tmp_path):
    def mixes(settings=(), **changes):
        path = tiny_study(tmp_path, stages={"window": {"data": {"web": 3, "safety": 1}}}, **changes)
        return [arm.recipe.stages["window"].data for arm in load_study(path, dict(settings)).arms]

    def written(**weights):
        return mixes({"window.data": weights})[0]

    assert mixes({"window.data.safety": 2})[0] == written(web=3, safety=2) != written(safety=2)
    assert mixes({"window.data.safety": 2, "stages.window.data.web": 5})[0] == written(web=5, safety=2)
    swept = mixes(sweep={"window.data.safety": [2, 4], "window.data.web": [7]})
    assert swept[::2] == [written(web=7, safety=2), written(web=7, safety=4)]
    assert mixes(sweep={"window.data": [{"safety": 2}]})[0] == written(safety=2)
