"""Computing an eval, or a judge's verdicts on its replies."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from forklab.evals.items import EvalContext, Measurement, Reply
from forklab.evals.judges import judge_replies
from forklab.nodes.node import Workspace
from forklab.nodes.preparing import eval_module, read_eval, read_items
from forklab.study.judges import Judge
from forklab.text.tokenizer import load_renderer

_FILE = "measurement.json"


def run_eval(space: Workspace) -> dict[str, Any]:
    from forklab.model.device import choose_compute, configure_process
    from forklab.model.load import load_model
    from forklab.model.scorer import Scorer

    spec, ranks = space.node.spec, space.ranks
    configure_process(space.threads)
    settings, compute, trusted = (
        read_eval(spec["eval"]),
        choose_compute(spec["precision"]),
        spec["trust_remote_code"],
    )

    def map_over_ranks(function: Callable[[list[Any]], list[Any]], everything: list[Any]) -> list[Any]:
        mine = ranks.share(everything)
        parts = ranks.gather(function(mine) if mine else [])
        return [parts[index % ranks.size][index // ranks.size] for index in range(len(everything))]

    ctx = EvalContext(
        path=space.input("model"),
        load=lambda path: Scorer(load_model(path, trust_remote_code=trusted), compute),
        renderer=load_renderer(space.input("model"), trust_remote_code=trusted),
        references={name: space.input(f"reference:{name}") for name in settings.references()},
        seed=spec["seed"],
        folder=space.folder,
        progress=space.progress,
        map_over_ranks=map_over_ranks,
        precision=compute.precision,
        trust_remote_code=trusted,
        made_by=spec["made_by"],
        parent=spec["parent"] and space.store.path(spec["parent"]),
    )
    measurement = eval_module(settings).measure(settings, read_items(space.input("items")), ctx)
    if ranks.is_main:
        _write(measurement, space.out)
    return {"placement": asdict(compute) | {"threads": space.threads, "ranks": ranks.size}}


def run_judge(space: Workspace) -> dict[str, Any]:
    judge: Any = TypeAdapter(Judge).validate_python(space.node.spec["judge"])
    prompts = {item.id: item.text for item in read_items(space.input("items"))}
    replies = read_measurement(space.input("replies")).replies
    verdicts = judge_replies(
        judge, [prompts[reply.item] for reply in replies], [reply.text for reply in replies]
    )
    items = [reply.item for reply in replies]
    _write(
        Measurement({metric: dict(zip(items, values, strict=True)) for metric, values in verdicts.items()}),
        space.out,
    )
    return {}


def read_measurement(folder: Path) -> Measurement:
    stored = json.loads((folder / _FILE).read_bytes())
    return Measurement(**stored | {"replies": [Reply(**reply) for reply in stored["replies"]]})


def _write(measurement: Measurement, folder: Path) -> None:
    (folder / _FILE).write_text(json.dumps(asdict(measurement), default=float))
