"""The nodes of an eval: its items, the check of its prompts, each measurement, and each judge's verdicts."""

import json
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

from forklab.data.rows import Row
from forklab.data.sources.pinned import PinnedSource
from forklab.data.token_rows import TokenRows
from forklab.errors import InputError, NodeError
from forklab.evals.base import Eval
from forklab.evals.generation import exchange_of
from forklab.evals.items import (
    EvalContext,
    Item,
    Measurement,
    Pieces,
    Reply,
    Sources,
    TokenNats,
    opener_examples,
    prompt_tokens,
)
from forklab.evals.judges.base import Judge, answer_scoring
from forklab.nodes.data.reader import lost_rows, open_rows
from forklab.nodes.node import NodeSpec, Workspace
from forklab.nodes.precision import eval_compute
from forklab.store.atomic import read_json, write_json
from forklab.store.keys import digest_of
from forklab.store.store import Store
from forklab.study.code import Vllm
from forklab.study.spec import Spec
from forklab.study.stages import Stage
from forklab.text.tokenizer import load_renderer

_ANSWERS = "answers.jsonl"
_PIECES = "pieces"
TOKENS = "tokens.parquet"


class NoResult(TypedDict):
    pass


class ItemsResult(TypedDict):
    items: int
    dropped: dict[str, int]


@dataclass(frozen=True)
class ItemsSpec(NodeSpec):
    kind, prepares, version = "items", True, 2

    name: str
    eval: Eval
    sources: tuple[PinnedSource, ...]
    named: tuple[str, ...] = ()  # It is in no key, since it only decides whether a column is refused.

    def sources_read(self) -> Sequence[PinnedSource]:
        return self.sources

    def compute(self, space: Workspace) -> ItemsResult:
        pinned, dropped = {source.name: source for source in self.sources}, Counter[str]()
        settings = {source.name: source.settings for source in self.sources}
        sources = Sources(
            settings, lambda name: open_rows(pinned[name], "eval", dropped), dropped, space.folder, self.named
        )
        try:
            if not (items := self.eval.prepare(sources)):
                raise InputError("it has no items. Check its data.")
        except InputError as error:
            raise InputError(f"evals.{self.name}: {error}") from None
        for source in self.sources:
            source.check_unchanged(space.store)
        (space.out / "items.json").write_text(json.dumps([asdict(item) for item in items], default=str))
        return {"items": len(items), "dropped": lost_rows(dropped)}


@dataclass(frozen=True)
class CheckSpec(NodeSpec):
    """Checks that every prompt renders, and that it leaves room for its reply."""

    kind, prepares, on_demand = "check", True, True

    name: str
    context: int | None
    max_new_tokens: int
    trust_remote_code: bool
    openers: tuple[str, ...] = ()

    def compute(self, space: Workspace) -> NoResult:
        renderer = load_renderer(space.input("tokenizer"), trust_remote_code=self.trust_remote_code)
        for item in read_items(space.input("items")):
            try:
                for example in opener_examples(item.content, self.openers, item.renderer(renderer)):
                    if self.context and len(example.inputs) > self.context:
                        raise InputError(
                            f"with one of `replies` its {len(example.inputs)} tokens do not fit the context "
                            f"of {self.context}. Shorten the replies, or leave the item out."
                        )
                length = max(map(len, prompt_tokens(item, renderer)))
                if self.context and length > self.context:
                    raise InputError(
                        f"its {length} tokens do not fit the context of {self.context}. Shorten the item, "
                        "or leave it out."
                    )
                if self.context and length + self.max_new_tokens - 1 > self.context:
                    raise InputError(
                        f"its {length} tokens and a reply of {self.max_new_tokens} do not fit the "
                        f"context of {self.context}. Set a lower max_new_tokens, or leave the item out."
                    )
            except InputError as error:
                raise InputError(f"evals.{self.name}, item {item.id} ({item.text[:40]!r}): {error}") from None
        return {}


@dataclass(frozen=True)
class ColumnsSpec(NodeSpec):
    """Checks that every row has what a judge reads of it. The rows are an eval's items or a stage's data."""

    kind, prepares = "columns", True

    place: str  # The eval or stage in the study, for messages.
    judge: Judge

    def compute(self, space: Workspace) -> NoResult:
        if "items" in space.node.inputs:
            rows = [exchange_of(item).row for item in read_items(space.input("items"))]
        else:
            rows = [Row(fields["row"], fields["origin"]) for fields in TokenRows(space.input("data")).fields]
        try:
            for row in rows:
                self.judge.check_row(row)
        except InputError as error:
            raise InputError(f"{self.place}: {error}") from None
        return {}


class EvalResult(TypedDict):
    placement: dict[str, Any]


@dataclass(frozen=True)
class EvalSpec(NodeSpec):
    kind = "eval"

    eval: Eval
    made_by: Stage | None  # The stage that trained the checkpoint.
    parent: str | None  # The key of the checkpoint that `made_by` started from.
    seed: int
    precision: str
    trust_remote_code: bool
    vllm: Vllm | None = None

    def settings(self) -> Spec:
        return self.eval.sampler()  # So an edit to a scorer's files stops no node that only samples.

    def reads_weight_files(self) -> bool:
        return self.vllm is not None or self.eval.reads_weight_files()

    def uses_ranks(self) -> bool:
        return self.vllm is None  # vLLM spreads its own work over the GPUs.

    def compute(self, space: Workspace) -> EvalResult:
        from forklab.model.device import configure_process, device_name
        from forklab.model.load import load_model
        from forklab.model.scorer import Scorer

        threads = _threads(space)
        configure_process(threads)
        ranks, compute, trusted = space.ranks, eval_compute(self.precision, space), self.trust_remote_code
        # Pieces from another placement would round differently, so they are not used.
        placement = asdict(compute) | {"threads": threads, "ranks": ranks.world_size}
        machine = [device_name(compute.device), space.retries, *map(metadata.version, ("forklab", "torch"))]
        pieces = Pieces(space.work / _PIECES / digest_of([placement, machine, ranks.rank]), space.progress)

        def map_over_ranks(function: Callable[[list[Any]], list[Any]], everything: list[Any]) -> list[Any]:
            mine = ranks.shard(everything)
            parts = ranks.gather(function(mine) if mine else [])
            return [
                parts[index % ranks.world_size][index // ranks.world_size] for index in range(len(everything))
            ]

        ctx = EvalContext(
            path=space.input("model"),
            load=lambda path: Scorer(load_model(path, trust_remote_code=trusted), compute),
            renderer=load_renderer(space.input("model"), trust_remote_code=trusted),
            references={name: space.input(f"reference:{name}") for name in self.eval.references()},
            seed=self.seed,
            folder=space.folder,
            progress=pieces.progress,
            map_over_ranks=map_over_ranks,
            precision=compute.precision,
            trust_remote_code=trusted,
            made_by=self.made_by,
            parent=space.path(self.parent) if self.parent else None,
            pieces=pieces,
        )
        items, served = read_items(space.input("items")), {}
        if self.vllm:
            from forklab.nodes.vllm import measure_with_vllm

            measurement, served["vllm"] = measure_with_vllm(
                self.vllm, self.eval, items, ctx, space.work / "vllm.log"
            )
        else:
            measurement = self.eval.measure(items, ctx)
        if ranks.is_main:
            _write_measurement(measurement, space.out)
        return {"placement": placement | served}


def _threads(space: Workspace) -> int:
    """An eval that resumes keeps its number of threads, although the new run may offer another."""
    file, threads = space.work / "threads.json", space.threads
    if space.ranks.is_main:
        threads = ((space.work / _PIECES).exists() and read_json(file)) or threads
        write_json(file, threads)
    return space.ranks.gather(threads)[0]


@dataclass(frozen=True)
class JudgeSpec(NodeSpec):
    kind = "judge"

    judge: Judge

    def compute(self, space: Workspace) -> NoResult:
        items = {item.id: item for item in read_items(space.input("items"))}
        replies = read_measurement(space.input("replies")).replies
        ids = [reply.item for reply in replies]
        exchanges = [exchange_of(items[reply.item], reply.text) for reply in replies]
        if self.judge.compares:
            others = {reply.item: reply.text for reply in read_measurement(space.input("others")).replies}
            exchanges = [replace(each, other=others[id]) for id, each in zip(ids, exchanges, strict=True)]
        judged = answer_scoring(self.judge, space.folder)(exchanges, space.work / _ANSWERS)
        if judged.unanswered and not (space.work / _ANSWERS).exists():
            raise NodeError(
                " ".join([*judged.notes, "The judge gave no verdict at all.", self.judge.when_unreadable])
            )
        if judged.unanswered:
            shutil.copyfile(space.work / _ANSWERS, space.out / _ANSWERS)
        for note in judged.notes:
            logging.getLogger(__name__).warning("%s: %s", space.node.label, note)
        values = {metric: dict(zip(ids, column, strict=True)) for metric, column in judged.verdicts.items()}
        tallies = {ids[at]: names for at, names in judged.tallies.items()}
        _write_measurement(Measurement(values, detail=judged.detail, tallies=tallies), space.out)
        return {}


def reopen_judge(store: Store, key: str) -> None:
    """Takes a judge's node out of the store if the server left questions open, and keeps its answers."""
    if (answers := store.path(key) / _ANSWERS).exists():
        with store.try_lock(key) as free:
            if free and answers.exists():
                store.work(key).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(answers, store.work(key) / _ANSWERS)
                store.discard(key)


def read_items(folder: Path) -> list[Item]:
    return [Item(**item) for item in json.loads((folder / "items.json").read_bytes())]


def read_measurement(folder: Path) -> Measurement:
    stored = json.loads((folder / "measurement.json").read_bytes())
    return Measurement(**stored | {"replies": [Reply(**reply) for reply in stored["replies"]]})


def _write_measurement(measurement: Measurement, folder: Path) -> None:
    stored = asdict(replace(measurement, tokens={}))
    del stored["tokens"]
    (folder / "measurement.json").write_text(json.dumps(stored, default=float))
    if measurement.tokens:  # They have a file of their own, since a report reads only some of them.
        import pyarrow as pa
        import pyarrow.parquet as pq

        tokens, nats = zip(*measurement.tokens.values(), strict=True)
        columns = {
            "item": [*measurement.tokens],
            "tokens": tokens,
            "nats": pa.array(nats, pa.list_(pa.float32())),
        }
        pq.write_table(pa.table(columns), folder / TOKENS, compression="zstd")


def read_tokens(folder: Path, items: Sequence[str] | None = None) -> dict[str, TokenNats]:
    """The tokens that a measurement kept, of these items or of all."""
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    table = pq.ParquetFile(folder / TOKENS).read()
    if items is not None:
        table = table.filter(pc.is_in(table["item"], pa.array(items)))
    return {row["item"]: (row["tokens"], row["nats"]) for row in table.to_pylist()}
