from support.models import tiny_renderer

from forklab.data.rows import Row, RowCounts
from forklab.data.tokenize import tokenize
from forklab.study.stages import View


def convert(rows, view):
    counts = RowCounts()
    return list(
        tokenize([Row(row, f"f:{n}") for n, row in enumerate(rows)], view, tiny_renderer(), False, counts)
    ), counts


def test_cut_and_dropped_chats_are_counted():
    rows = [
        {"prompt": "z" * 40, "completion": "a"},
        {"prompt": "a", "completion": "z" * 40},
        {"prompt": "a", "completion": "b"},
    ]
    kept, counts = convert(rows, View("chat", max_len=16))
    assert (counts.rows, counts.truncated, counts.dropped) == (2, 1, {"no reply within max_len": 1})
    assert len(kept[0].segments[0]) == 16


def test_a_pair_that_differs_only_past_the_limit_is_dropped():
    late = {"prompt": "a", "chosen": "z" * 30 + "x", "rejected": "z" * 30 + "y"}
    _, counts = convert([late, {"prompt": "a", "chosen": "x", "rejected": "y"}], View("pair", max_len=16))
    assert (counts.rows, counts.dropped) == (1, {"replies differ only past the limit": 1})


def test_a_cut_reply_does_not_teach_the_model_to_stop():
    (row,), counts = convert(
        [{"prompt": "a", "completion": "z" * 30}], View("chat", max_len=99, max_reply_len=5)
    )
    assert sum(row.scored[0]) == 5 and counts.truncated == 1
    assert tiny_renderer().stop not in row.segments[0]


def test_an_endless_stream_is_read_only_as_far_as_needed():
    def endless():
        while True:
            yield Row({"text": "zzzz"}, "stream")

    assert (
        len(list(tokenize(endless(), View("text", take_tokens=52), tiny_renderer(), False, RowCounts())))
        == 11
    )
