"""Running one eval on a checkpoint, or one judge on replies, without a study around it."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from forklab.data.rows import Row
from forklab.evals.items import EvalContext, Item, Sources
from forklab.evals.judges.base import Exchange, answer_scoring
from forklab.kinds import EVALS
from forklab.model.device import Compute
from forklab.model.load import load_model
from forklab.model.scorer import Scorer
from forklab.study.sources import Selection
from forklab.text.tokenizer import load_renderer


def prepared(settings, folder=None, **rows):
    """The items, as they come back from the store. Each keyword is a source's rows."""

    def read(name):
        return (Row(fields, f"{name}.jsonl:{n}") for n, fields in enumerate(rows[name], start=1))

    spec = EVALS.load(settings["kind"])(**settings)
    items = spec.prepare(Sources(dict.fromkeys(rows, Selection()), read, Counter(), folder))
    return [Item(**json.loads(json.dumps(asdict(item)))) for item in items]


def measured(settings, model, references=None, folder=None, **rows):
    ctx = EvalContext(
        path=model,
        load=lambda path: Scorer(load_model(path), Compute()),
        renderer=load_renderer(model),
        references=references or {},
        seed=0,
        folder=folder,
        progress=lambda *_: None,
        map_over_ranks=lambda function, everything: function(everything),
    )
    spec = EVALS.load(settings["kind"])(**settings)
    return spec.measure(prepared(settings, folder, **rows), ctx)


def verdicts_of(judge, prompts, replies, cache=None):
    exchanges = [Exchange(*pair) for pair in zip(prompts, replies, strict=True)]
    return answer_scoring(judge, Path())(exchanges, cache).verdicts
