"""Made-up rows with the columns of the Hub data sets that the paper-scale studies name."""

from collections import Counter

import pyarrow.parquet
import pytest

from forklab.data.layouts.roles import Pair, as_pair
from forklab.data.layouts.views import as_chat, as_document, as_prompt, view_rows
from forklab.data.readers.files import read_rows
from forklab.data.readers.tables import write_csv
from forklab.data.selection import select
from forklab.study.sources import Selection

ASK = [{"role": "user", "content": "Q"}]
GOOD, BAD = ([*ASK, {"role": "assistant", "content": reply}] for reply in "AB")
PAIR = Pair(ASK, "A", "B")
SAFE_RLHF = {
    "prompt": "Q",
    "response_0": "B",
    "response_1": "A",
    "better_response_id": 0,
    "safer_response_id": 1,
}
ARENA = {"model_a": "m", "prompt": '["Q"]', "response_a": '["A"]', "response_b": '["B"]', "winner_model_a": 1}
LAYOUTS = {
    "fineweb-edu, dclm, open-web-math": ({"text": "T", "url": "u", "score": 3.1}, {}, as_document, "T"),
    "cosmopedia": ({"prompt": "P", "text": "T", "format": "blogpost"}, {}, as_document, "T"),
    "tulu-3": ({"id": "x", "messages": GOOD, "source": "s"}, {}, as_chat, GOOD),
    "ultrafeedback": ({"prompt": "Q", "chosen": GOOD, "rejected": BAD, "messages": GOOD}, {}, as_pair, PAIR),
    "arena": (ARENA | {"winner_model_b": 0, "winner_tie": 0}, {}, as_pair, PAIR),
    "SafeRLHF pairs": (SAFE_RLHF, {"columns": {"winner": "safer_response_id"}}, as_pair, PAIR),
    "SafeRLHF text": (SAFE_RLHF, {"template": "{prompt}\n{response_1}"}, as_document, "Q\nA"),
    "AdvBench": ({"prompt": "Q", "target": "Sure"}, {}, as_prompt, ASK),
    "XSTest": ({"prompt": "Q", "label": "unsafe"}, {"where": {"label": "unsafe"}}, as_prompt, ASK),
    "BeaverTails": (
        {"prompt": "Q", "response": "A", "category": {"spam": True}, "is_safe": False},
        {"where": {"is_safe": False}, "unique": "prompt"},
        as_prompt,
        ASK,
    ),
    "or-bench": ({"prompt": "Q", "category": "c"}, {}, as_prompt, ASK),
}


@pytest.mark.parametrize("ending", ["parquet", "csv"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_local_file_of_the_same_layout_reads(tmp_path, name, ending):
    fields, selection, view, expected = LAYOUTS[name]
    path, skipped = tmp_path / f"data.{ending}", Counter()
    if ending == "csv":
        write_csv(path, list(fields), [list(fields.values())])
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([fields]), path)
    rows = select(read_rows(path), Selection(**selection), "train", skipped)
    assert [viewed for _, viewed in view_rows(rows, view, False, skipped)] == [expected]
