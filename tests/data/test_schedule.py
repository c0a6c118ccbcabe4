import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from forklab.data.schedule import FilledBatchSampler, RowBatchSampler, TokenBatchSampler, TokenizedDataset
from forklab.data.token_rows import RowWriter, TokenRow, TokenRows
from forklab.study.stages import Mix

mix_of = TypeAdapter(Mix).validate_python
quick = settings(max_examples=40, derandomize=True, deadline=None)
lengths = st.lists(st.integers(1, 30), min_size=1, max_size=8)


def dataset(folder, name, sizes, first):
    """Every token is one more than the token before it, so that each can be told from all others."""
    (folder / name).mkdir()
    starts = first + np.cumsum([0, *(size + 1 for size in sizes)])
    with closing(RowWriter(folder / name)) as writer:
        writer.write(TokenRow([list(range(s, s + n + 1))]) for s, n in zip(starts, sizes, strict=False))
    return TokenizedDataset(name, TokenRows(folder / name))


def datasets(folder, a=(5, 9, 3, 14), b=(7, 2, 11)):
    return {"a": dataset(folder, "a", a, 0), "b": dataset(folder, "b", b, 1000)}


def labels(sampler):
    return [
        int(label)
        for step in range(sampler.steps)
        for piece in sampler.step(step)[0]
        for label in piece.labels
    ]


@quick
@given(lengths, lengths, st.integers(1, 400), st.integers(1, 4), st.integers(1, 17), st.floats(0.01, 9))
def test_a_token_budget_is_exact_and_no_token_is_skipped(a, b, budget, batch_size, seq_len, weight):
    with tempfile.TemporaryDirectory() as folder:
        sampler = TokenBatchSampler(
            datasets(Path(folder), a, b), mix_of({"a": weight, "b": 1}), budget, batch_size, seq_len, (0,)
        )
        steps = [sampler.step(step)[0] for step in range(sampler.steps)]
        seen = Counter(labels(sampler))
    assert seen.total() == budget
    assert all(sum(len(piece.labels) for piece in step) == batch_size * seq_len for step in steps[:-1])
    assert all(len(p.inputs) <= seq_len and (p.labels == p.inputs + 1).all() for step in steps for p in step)
    from_a = [count for token, count in seen.items() if token < 1000]
    assert abs(sum(from_a) - budget * weight / (weight + 1)) <= 1
    assert sampler.use("a") == (sum(from_a), sum(from_a) / sum(a))
    # No token comes twice before every token has come once.
    assert len(from_a) == min(sum(from_a), sum(a)) and max(from_a, default=0) - min(from_a, default=0) <= 1


def test_two_orders_of_a_sequence_hold_the_same_tokens(tmp_path):
    both = datasets(tmp_path)
    forward = labels(TokenBatchSampler(both, mix_of([{"data": "a", "share": 3}, "b"]), 24, 2, 5, (0,)))
    backward = labels(TokenBatchSampler(both, mix_of(["b", {"data": "a", "share": 3}]), 24, 2, 5, (0,)))
    assert max(forward[:18]) < 1000 <= min(forward[18:])
    assert backward == forward[18:] + forward[:18]


def test_a_mix_of_rows_holds_its_weights_in_every_step(tmp_path):
    both = datasets(tmp_path)
    sampler = RowBatchSampler(both, mix_of({"a": 3, "b": 1}), 42, 4, (0,))
    steps = [sampler.step(step)[0] for step in range(sampler.steps)]
    assert [len(step) for step in steps] == [4] * 10 + [2]
    assert all(abs(sum(rows is both["a"].rows for rows, _ in step) - 3) <= 1 for step in steps[:-1])
    taken = [row for step in steps for rows, row in step if rows is both["a"].rows]
    assert sampler.use("a") == (sum((5, 9, 3, 14)[row] for row in taken), len(taken) / 4)


def test_the_order_depends_on_seed_and_pass_but_not_on_earlier_calls(tmp_path):
    one = {"a": dataset(tmp_path, "a", [3] * 20, 0)}

    def rows(seed, step):
        return [row for _, row in RowBatchSampler(one, mix_of("a"), 40, 20, (seed, "sft")).step(step)[0]]

    assert sorted(rows(0, 0)) == sorted(rows(0, 1)) == list(range(20))
    assert rows(0, 0) != rows(0, 1) != rows(1, 1)
    walked = RowBatchSampler(one, mix_of("a"), 40, 20, (0, "sft"))
    assert [[row for _, row in walked.step(step)[0]] for step in (0, 1)] == [rows(0, 0), rows(0, 1)]


def filled_steps(sampler):
    return [sampler.step(step)[0] for step in range(sampler.steps)]


@quick
@given(
    lengths, lengths, st.sampled_from([{"a": 3, "b": 1}, ["b", "a"]]), st.integers(1, 9), st.integers(30, 90)
)
def test_filled_batches_hold_the_budget_and_the_rows_of_ordinary_ones(a, b, mix, steps, batch_tokens):
    with tempfile.TemporaryDirectory() as folder:
        data, longest = datasets(Path(folder), a, b), max(a + b)
        sampler = FilledBatchSampler(data, mix_of(mix), batch_tokens, (0, "s"), steps=steps)
        batches = filled_steps(sampler)
        sizes = [sum(int(rows.lengths[row]) for rows, row in batch) for batch in batches]
        assert len(batches) == steps and all(batches)
        assert abs(sum(sizes) - steps * batch_tokens) <= longest / 2
        assert all(abs(size - sum(sizes) / steps) <= longest for size in sizes)
        assert sum(sampler.use(name)[0] for name in data) == sum(sizes)
        picks = [pick for batch in batches for pick in batch]
        assert picks == RowBatchSampler(data, mix_of(mix), len(picks), len(picks), (0, "s")).step(0)[0]
        numbers = [step for step, batch in enumerate(batches) for _ in batch]
        assert [sampler.step_of(position) for position in range(len(picks))] == numbers


@quick
@given(lengths, st.integers(1, 40))
def test_filled_batches_of_one_pass_take_each_row_once_even_if_it_overflows(sizes, batch_tokens):
    with tempfile.TemporaryDirectory() as folder:
        data = {"a": dataset(Path(folder), "a", sizes, 0)}
        batches = filled_steps(FilledBatchSampler(data, mix_of("a"), batch_tokens, (0, "s"), rows=len(sizes)))
        assert all(batches)
        assert sorted(row for batch in batches for _, row in batch) == list(range(len(sizes)))
