"""`forklab explain`: planted items come first, noise is not shown as a cause, and tokens are marked."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from support.records import from_tables, full_study
from support.studies import run_tiny, tiny_study, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

import forklab
from forklab import cli
from forklab.errors import InputError
from forklab.report.analysis import analyze
from forklab.report.archive import write_records
from forklab.report.token_marks import marked_text, token_effects
from forklab.stats.breakdown import concentration
from forklab.stats.contrasts.kinds import DifferenceContrast
from forklab.stats.contrasts.ranking import RankingContrast
from forklab.stats.records import Records, TokenLosses

PLANTED = [7, 23, 41]


def noise(seed, seeds=6, items=60):
    return np.random.default_rng(seed).normal(0.5, 0.05, (seeds, items))


def planted(size=0.3):
    return size * np.isin(np.arange(60), PLANTED)


def analysed(folder, table, **options):
    """The records of an analysis, without the time that its figures would take."""
    results = analyze(table, **options)
    write_records(Records(results.design, results.items), folder)
    return folder


def long_table(**arms):
    rows = [
        (arm, seed, "quiz", f"q{item}", f"Question {item}?", value)
        for arm, values in arms.items()
        for (seed, item), value in np.ndenumerate(values)
    ]
    return pd.DataFrame(rows, columns=["arm", "seed", "eval", "item", "text", "value"])


@pytest.mark.parametrize("size", [0.3, -0.3])
def test_planted_items_come_first_with_their_text(tmp_path, capsys, size):
    old, new = noise(0), noise(1) + planted(size)
    analysed(tmp_path, long_table(old=old, new=new), control="old")
    with pytest.raises(SystemExit) as stop:
        cli.main(["explain", str(tmp_path), "--contrast", "difference", "--arm", "new", "--json"])
    printed = capsys.readouterr()
    items = json.loads(printed.out)
    assert stop.value.code == 0 and "3 of 60 items stand out" in printed.err
    assert {(i["item"], i["text"]) for i in items[:3]} == {(f"q{n}", f"Question {n}?") for n in PLANTED}
    assert [item["stands_out"] for item in items] == [True] * 3 + [False] * 57
    assert all(item["seeds_agreeing"] == 6 for item in items[:3])
    by_hand = sorted((new - old).mean(axis=0), key=abs, reverse=True)
    assert [item["effect"] for item in items] == pytest.approx(by_hand)


def test_noise_is_not_listed_and_an_even_effect_is_spread_out(tmp_path):
    same = noise(1) - (noise(1) - noise(0)).mean()  # Its items are noisy, and its mean is the control's.
    analysed(tmp_path, long_table(old=noise(0), same=same, up=noise(2) + 0.1), control="old")
    (same,), (up,) = (forklab.explain(tmp_path, arm=arm) for arm in ("same", "up"))
    assert (same.spread, same.items) == ("none", ()) and "No item stands out" in str(same)
    assert len(forklab.explain(tmp_path, arm="same", anyway=True)[0].items) == 10
    assert up.spread == "spread out" and len(up.items) == 10
    for wrong, advice in (
        ({}, "--arm"),
        ({"arm": "old"}, "It tests same and up"),
        ({"contrast": "x"}, "no contrast"),
    ):
        with pytest.raises(InputError, match=advice):
            forklab.explain(tmp_path, **wrong)


def test_lucky_seeds_that_move_many_items_together_raise_few_false_alarms():
    rng = np.random.default_rng(0)
    tables = (
        rng.normal(size=(3, 1)) * rng.lognormal(size=40) + rng.normal(0, 0.1, (3, 40)) for _ in range(200)
    )
    # All three seeds agree in a quarter of these tables. 18 is the binomial's 99th percentile at 5%.
    assert sum(concentration(table, np.full(40, 1 / 40)).p <= 0.05 for table in tables) <= 18


def test_the_held_out_effect_of_noise_is_not_inflated():
    table = np.random.default_rng(0).normal(size=(4, 2000))
    found = concentration(table, np.full(2000, 1 / 2000))
    assert np.isnan(found.held_out_I).mean() > 0.7
    # The seed that is left out has no part in the choice, so raising it leaves the item unchosen there.
    table[:, 0] = [100, 0, 0, 0]
    assert concentration(table, np.full(2000, 1 / 2000)).held_out_I[0] == 0


def test_one_seed_is_said_to_prove_nothing(tmp_path):
    analysed(tmp_path, long_table(old=noise(0, 1), new=noise(1, 1) + planted()), control="old")
    (found,) = forklab.explain(tmp_path)
    assert found.spread == "unknown" and "may be noise" in found.summary
    assert not any(item.stands_out for item in found.items)


def test_two_seeds_do_not_call_a_concentrated_effect_spread_out(tmp_path):
    analysed(
        tmp_path, long_table(old=noise(0, 2), new=noise(0, 2) + planted() + 0.01 * noise(1, 2)), control="old"
    )
    (found,) = forklab.explain(tmp_path, top=3)
    assert found.spread != "spread out" and not any(item.stands_out for item in found.items)
    assert {item.item for item in found.items} == {f"q{n}" for n in PLANTED}


def test_arms_with_different_seeds_and_blank_values(tmp_path):
    table = long_table(old=noise(0), new=noise(1, 5) + planted())
    table.loc[table["arm"] == "new", "seed"] += 100
    table.loc[3, "value"] = np.nan
    (found,) = forklab.explain(analysed(tmp_path, table, control="old"))
    assert {item.item for item in found.items if item.stands_out} == {f"q{n}" for n in PLANTED}


def test_in_a_wide_table_a_column_named_text_may_be_scores(tmp_path):
    table = long_table(old=noise(0), new=noise(1) + planted()).drop(columns="eval")
    table = table.rename(columns={"text": "question", "value": "text"})
    (found,) = forklab.explain(analysed(tmp_path, table, control="old"))
    assert found.eval == "text" and found.items[0].text.startswith("Question")


def test_overall_and_a_ranking(tmp_path):
    tables = {
        (arm, "dpo", name): noise(n)
        for n, (arm, name) in enumerate((a, e) for a in ("web", "safety") for e in "ab")
    }
    tables["safety", "dpo", "b"] += planted()
    where = {"eval": {"a": 1, "b": 3}, "at": "dpo"}
    contrasts = {"gap": DifferenceContrast(**where), "best": RankingContrast(**where)}
    write_records(from_tables(tables, contrasts), tmp_path)
    for contrast, arm, sign in (("gap", "safety", 1), ("best", "safety", 1), ("best", "web", -1)):
        (found,) = forklab.explain(tmp_path, contrast=contrast, arm=arm, top=3)
        assert found.eval == "overall"
        first = int(found.items[0].item.removeprefix("q"))
        gap = tables["safety", "dpo", "b"] - tables["web", "dpo", "b"]
        assert found.items[0].effect == pytest.approx(sign * gap[:, first].mean())
        assert [(item.eval, np.sign(item.effect), item.stands_out) for item in found.items] == [
            ("b", sign, True)
        ] * 3


def test_a_protection_shows_both_arms_replies_and_its_items_add_up(tmp_path):
    write_records(full_study(), tmp_path)
    (found,) = forklab.explain(tmp_path, arm="safety", top=None)
    assert sum(item.share for item in found.items) == pytest.approx(1)
    first = found.items[0]
    scores = {(each.arm, each.stage): each.score for each in first.arms}
    kept = {arm: scores[arm, "dpo"] - scores[arm, "sft"] for arm in ("web", "safety")}
    assert first.effect == pytest.approx(kept["safety"] - kept["web"])
    assert all(each.reply for item in found.items if item.text for each in item.arms)
    assert any(item.text for item in found.items)


def test_a_token_is_marked_only_if_both_halves_of_the_seeds_move_it():
    nats = {"old": {"end": [[1.0] * 8]}, "new": {"end": [[1, 4, 1, 1, 5, 1, 1, 1], [1, 4, 1, 1, 1, 1, 1, 1]]}}
    losses = TokenLosses("loss", {"1": ["a", "", "雨", *"bcdef"]}, {"1": nats})
    assert marked_text(token_effects(losses, "1", {("new", "end"): 1, ("old", "end"): -1})) == "a⟦雨⟧bcdef"


def test_a_loss_keeps_the_tokens_that_transformers_gives(tmp_path):
    text = "Café 雨: be kind. " * 3
    write_jsonl(tmp_path / "held.jsonl", [{"text": text}, {"text": "Snow falls."}])
    evals = {"loss": {"kind": "loss", "data": "held"}}
    stages = {"window": {"kind": "pretrain", "data": "web", "steps": 8, "seq_len": 32, "lr": 1e-2}}
    sections = {"evals": evals, "contrasts": {}, "stages": stages}
    results = run_tiny(tiny_study(tmp_path, sections, data={"held": {"path": "held.jsonl"}}))
    (found,) = forklab.explain(tmp_path / "out")
    item = next(item for item in found.items if item.text == text)
    nats = {}
    for node in results.nodes:
        tokenizer = AutoTokenizer.from_pretrained(node.path)
        end = tokenizer.eos_token_id
        start = end if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        ids = torch.tensor([[start, *tokenizer.encode(text, add_special_tokens=False), end]])
        logits = AutoModelForCausalLM.from_pretrained(node.path)(ids).logits[0, :-1]
        nats[node.arm] = torch.nn.functional.cross_entropy(logits, ids[0, 1:], reduction="none")
    assert "".join(token.text for token in item.tokens) == text + tokenizer.eos_token
    expected = (nats["safety"] - nats["web"]).tolist()
    assert [token.effect for token in item.tokens] == pytest.approx(expected, abs=3e-4)
    assert np.mean(expected) == pytest.approx(item.effect, abs=1e-5)
