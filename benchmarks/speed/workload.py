"""The batches of the benchmark on published models: real text, as token ids."""

from collections import Counter
from itertools import islice
from pathlib import Path

from forklab.data.layouts.roles import as_pair
from forklab.data.layouts.views import as_chat, as_document
from forklab.data.sources.pinned import pin_source
from forklab.gpu_check.workload import TimedRow, TimedWork
from forklab.model.device import Compute, choose_compute
from forklab.model.load import load_model
from forklab.model.precision import compare_with_fp32
from forklab.nodes.data.reader import open_rows
from forklab.nodes.precision import is_sound
from forklab.store.store import Store
from forklab.study.load import load_study
from forklab.text.examples import reply_example
from forklab.text.render import Renderer
from forklab.text.tokenizer import load_renderer

SEQ_LEN = 128
NEW_TOKENS = {"grpo": 16, "generate": 32}
ROWS_PER_STEP = {"pretrain": 4, "sft": 6, "dpo": 2, "grpo": 1, "generate": 16}


def source(name: str):
    """One of erosion-small's public files, downloaded or taken from FORKLAB_MIRROR."""
    return pin_source(name, load_study("erosion-small").file.data[name], Path(), Store(), fetch=True)


def compute_for(model: str) -> Compute:
    """What `precision: auto` comes to for this model. Every contender uses it, to do the same work."""
    compute, renderer = choose_compute("auto"), load_renderer(model)
    if compute.precision == "fp32":
        return compute
    groups = [[reply_example(row.prompt, row.replies[0])] for row in batches("pretrain", renderer, 1, 1)[0]]
    sound = is_sound(*compare_with_fp32(load_model(model), compute.device, groups))
    return compute if sound else choose_compute("fp32")


def real_workload(task: str, model: str, precision: str, steps: int, scale: int) -> TimedWork:
    rows = batches(task, load_renderer(model), steps, scale)
    return TimedWork(task, task, model, precision, rows, NEW_TOKENS.get(task, 0))


def batches(task: str, renderer: Renderer, steps: int, scale: int) -> list[list[TimedRow]]:
    size = ROWS_PER_STEP[task] * scale
    rows = list(islice(_rows(task, renderer), steps * size))
    assert len(rows) == steps * size, "the data has too few rows for this scale"
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _rows(task: str, renderer: Renderer):
    name = {"pretrain": "web", "dpo": "pairs"}.get(task, "dolly")
    for row in open_rows(source(name), "train", Counter()):
        if task == "pretrain":
            (tokens,) = renderer.documents([as_document(row)])
            for start in range(0, len(tokens) - SEQ_LEN, SEQ_LEN):
                yield TimedRow(tokens[start : start + 1], (tokens[start + 1 : start + SEQ_LEN],))
            continue
        pair = as_pair(row) if task == "dpo" else None
        messages = pair.prompt if pair else as_chat(row)[:-1]
        prompt = renderer.prompt(messages)
        if len(prompt) > 96:
            continue
        if task in NEW_TOKENS:
            yield TimedRow(prompt, text=renderer.tokenizer.decode(prompt))
            continue
        texts = (pair.chosen, pair.rejected) if pair else (as_chat(row)[-1]["content"],)
        room = 64 if pair else 160 - len(prompt)
        yield TimedRow(
            prompt, tuple(renderer.reply(messages, text).tokens[len(prompt) :][:room] for text in texts)
        )
