"""Any task or group of EleutherAI's lm-evaluation-harness, with one record per document.

Its caches ignore the model, so none is used. The documents are read once before training, and each
checkpoint is scored only if it is given those same documents.
"""

import io
import json
import numbers
import random
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from forklab.data.rows import Row
from forklab.errors import InputError, NodeError, require, suggest
from forklab.evals.base import OpenEval, parts_of
from forklab.evals.items import EvalContext, Item, Measurement, Reply, Sources
from forklab.evals.lm_eval_context import WithinContext
from forklab.model.size import rope_switches
from forklab.store.keys import digest_of
from forklab.study.evals import Direction
from forklab.study.keying import Files
from forklab.study.spec import Count, Whole
from forklab.tasks.reasoning import after_reasoning, with_opening
from forklab.text.render import Renderer
from forklab.wording import code, counted

_SEED = 1234  # lm-eval's own
_GUESSABLE = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")
# Every metric, item and value of one task, and the replies if it generates any.
_TaskResult = tuple[list[tuple[str, str, float | None]], list[Reply]]


class LmEval(OpenEval):
    libraries: ClassVar[tuple[str, ...]] = ("lm_eval",)
    bf16_is_enough: ClassVar[bool] = True
    key_version: ClassVar[int] = 2

    kind: Literal["lm_eval"]
    task: str
    """A task, group or tag of lm-eval, such as `hellaswag` or `mmlu`."""
    main_metric: str = Field(default="acc", alias="metric")
    """The one that contrasts use unless they name another. With a filter: `exact_match,strict-match`."""
    files: Files = ()
    """Folders of your own tasks, which replace lm-eval's, and their data. Their bytes are part of the key."""
    limit: Count | None = None
    """The first so many documents of each task."""
    shots: Whole | None = None
    """Examples before each document. The task's own number unless given."""
    chat: bool = False
    """Put each document in the chat template."""
    max_gen_toks: Count | None = None
    """For a task that generates text. Unless given, the task's own limit, or else 4,096 tokens."""
    batch_size: Count = 16
    run_code: bool = False
    """Allow a task that runs the code which the model writes."""
    edition: Whole = 0
    """Raise it to read the documents again, after they have changed on the Hub."""

    def usual_direction(self, metric: str) -> Direction | None:
        return "higher" if self.is_rate(metric) else None

    def is_rate(self, metric: str) -> bool:
        name = metric.partition(",")[0]
        return name == "exact_match" or "acc" in name.split("_")

    def definition(self, metric: str) -> str:
        shots = "" if self.shots is None else f", with {counted(self.shots, 'example')}"
        return f"{code(metric)} on lm-eval's {code(self.task)}{shots}"

    def prepare(self, sources: Sources) -> list[Item]:
        tasks = _load_tasks(self, sources.folder)
        for name, task in tasks.items():
            if self.metric not in (known := _metrics(task).values()):
                raise InputError(
                    f"the task '{name}' has no metric '{self.metric}' that is a mean over documents. "
                    f"Set `metric`. {suggest(self.metric, known)}"
                )
            if getattr(task, "UNSAFE_CODE", False) and not self.run_code:
                raise InputError(
                    f"the task '{name}' runs code that the model writes. To allow it, set `run_code: true`."
                )
            _check_files_are_keyed(task, self, sources.folder)
        return _all_items(tasks, self)

    def fetch(self, folder: Path) -> None:
        _load_tasks(self, folder)

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        tasks = _load_tasks(self, ctx.folder)
        if _all_items(tasks, self) != items:
            raise NodeError(
                f"The documents of '{self.task}' have changed since they were first read, so checkpoints "
                "would not be compared on the same items. Raise the eval's `edition` to measure them again."
            )
        values: dict[str, dict[str, float | None]] = {}
        # Whole tasks go to each rank, since the few-shot examples of a document depend on those before it.
        harness = cache(lambda: _load_harness(self, ctx))
        by_task = ctx.map_resumably(
            lambda part: _evaluate([tasks[name] for name in part], harness(), self, ctx),
            list(tasks),
            _TaskResult,
            size=1,
        )
        for metric, item, value in chain.from_iterable(scores for scores, _ in by_task):
            values.setdefault(metric, {})[item] = value
        return self.narrowed(
            Measurement(values, [reply for _, replies in by_task for reply in replies]), items
        )

    def narrowed(self, measurement: Measurement, items: list[Item]) -> Measurement:
        guesses = [item.content["guess"] for item in items]
        guessable = (metric for metric in _GUESSABLE if metric in measurement.values and all(guesses))
        return replace(measurement, baselines={metric: fmean(guesses) for metric in guessable})


def _load_harness(spec: LmEval, ctx: EvalContext) -> Any:
    from lm_eval.models.huggingface import HFLM

    from forklab.model.device import choose_compute, fit_batch
    from forklab.model.load import load_model

    model = load_model(ctx.path, trust_remote_code=ctx.trust_remote_code).to(choose_compute().device)
    tokenizer, dtype = ctx.renderer.tokenizer, "bfloat16" if ctx.precision == "bf16" else None
    # With LongRoPE, the longest sequence of a batch picks the rotary embeddings of all.
    batch_size = 1 if rope_switches(model.config.to_dict()) else fit_batch(spec.batch_size)
    with _harness(ctx.folder):
        harness = HFLM(model, tokenizer=tokenizer, batch_size=batch_size, mixed_precision_dtype=dtype)
    _score_answers_only(harness, ctx.renderer)
    return harness


def _score_answers_only(harness: Any, renderer: Renderer) -> None:
    """Hands a task's filters what follows the reasoning, and keeps each whole reply for the report."""
    generate, decode = harness.generate_until, harness.tok_decode

    def tok_decode(tokens: list[int] | int, **options: Any) -> str:
        """lm-eval drops special tokens, which may be the ones that mark reasoning."""
        if isinstance(tokens, int):
            return decode(tokens, **options)
        marked = renderer.decode([token for token in tokens if token != renderer.tokenizer.pad_token_id])
        return marked if after_reasoning(marked) != marked else decode(tokens, **options)

    def generate_until(requests: list[Any], **options: Any) -> list[str]:
        answers = []
        for request, reply in zip(requests, generate(requests, **options), strict=True):
            whole = with_opening(reply, request.args[0])
            harness.whole_replies.setdefault((request.task_name, request.doc_id), whole)
            answers.append(reply if (answer := after_reasoning(whole)) == whole else answer.lstrip())
        return answers

    harness.whole_replies, harness.tok_decode, harness.generate_until = {}, tok_decode, generate_until


def _evaluate(tasks: list[Any], harness: Any, spec: LmEval, ctx: EvalContext) -> list[_TaskResult]:
    from lm_eval.evaluator import evaluate

    records = []
    for task in tasks:
        model = WithinContext(harness)
        with _harness(ctx.folder):
            results = evaluate(
                model,
                {"tasks": {task.task_name: task}, "groups": {}},
                limit=spec.limit,
                cache_requests=False,
                bootstrap_iters=0,
                apply_chat_template=spec.chat,
                fewshot_as_multiturn=spec.chat,
                confirm_run_unsafe_code=spec.run_code,
            )
        samples = results["samples"][task.task_name]
        scored = [
            (
                name,
                f"{task.task_name}/{sample['doc_id']}",
                None if sample["doc_id"] in model.too_long else _number(sample.get(metric)),
            )
            for (metric, filter_name), name in _metrics(task).items()
            for sample in samples
            if sample["filter"] == filter_name
        ]
        records.append((scored, _replies(task, samples, model)))
        ctx.progress(len(records), len(tasks))
    return records


def _replies(task: Any, samples: list[dict[str, Any]], model: WithinContext) -> list[Reply]:
    """lm-eval does not say why a reply ended, so one that is as long as the limit counts as cut."""
    asked = (sample["doc_id"] for sample in samples if sample["doc_id"] in model.limits)
    texts = {n: model.whole_replies[task.task_name, n] for n in asked}
    return [
        Reply(
            f"{task.task_name}/{n}",
            text,
            len(model.tok_encode(text, add_special_tokens=False)) < model.limits[n],
        )
        for n, text in texts.items()
    ]


def _load_tasks(spec: LmEval, folder: Path) -> dict[str, Any]:
    manager_class = require("lm_eval.tasks", "lm-eval").TaskManager
    own = [path for path in _declared(spec, folder) if any(path.rglob("*.yaml"))]
    with _harness(folder):
        manager = manager_class(include_path=own, include_defaults=False) if own else _built_in(manager_class)
        if spec.task not in manager.all_tasks:
            hint = suggest(spec.task, manager.all_tasks)
            hint = hint if len(hint) < 300 else "See `lm-eval ls tasks`."
            where = "the folders under `files` have" if own else "lm-eval has"
            raise InputError(f"{where} no task '{spec.task}'. {hint}")
        try:
            tasks: dict[str, Any] = manager.load([spec.task])["tasks"]
        except Exception as error:  # a task's own code and its data set may raise anything
            raise InputError(f"lm-eval cannot load '{spec.task}': {type(error).__name__}: {error}") from None
    for task in tasks.values():
        _check_sentence_splitter(task)
        if spec.shots and task.get_config("num_fewshot") == 0:
            raise InputError(f"the task '{task.task_name}' takes no examples. Remove `shots`.")
        shots = task.get_config("num_fewshot") if spec.shots is None else spec.shots
        task.set_config("num_fewshot", shots or 0)
        task.set_fewshot_seed(_SEED)
        if spec.max_gen_toks and task.get_config("output_type") == "generate_until":
            settings = task.get_config("generation_kwargs") | {"max_gen_toks": spec.max_gen_toks}
            task.set_config("generation_kwargs", settings)
    return tasks


def _check_sentence_splitter(task: Any) -> None:
    """IFEval downloads one when it is imported. It ignores a failure, and breaks only as it scores."""
    code = getattr(task.get_config("process_results"), "__code__", None)
    if not (code and Path(code.co_filename).parent.name == "ifeval" and (nltk := sys.modules.get("nltk"))):
        return
    try:
        nltk.data.find("tokenizers/punkt_tab")
    except LookupError:
        raise InputError(
            f"the task '{task.task_name}' needs NLTK's punkt_tab, which is not here and could not be "
            "downloaded. Where there is a network, run `python -m nltk.downloader -d FOLDER punkt_tab`. "
            "Then name that folder in NLTK_DATA, on a file system that all jobs can read."
        ) from None


@cache
def _built_in(manager_class: Any) -> Any:
    """Indexing lm-eval's own tasks reads thousands of files, so it is done once."""
    return manager_class()


def _declared(spec: LmEval, folder: Path) -> list[Path]:
    return [(folder / Path(name).expanduser()).resolve() for name in spec.files]


def _check_files_are_keyed(task: Any, spec: LmEval, folder: Path) -> None:
    pending = [(task.get_config("dataset_kwargs") or {}).get("data_files")]
    while pending:
        named = pending.pop()
        if isinstance(named, dict | list):
            pending += named.values() if isinstance(named, dict) else named
            continue
        path = (folder / named).resolve() if named else None
        if path and path.exists() and not any(map(path.is_relative_to, _declared(spec, folder))):
            raise InputError(
                f"the task '{task.task_name}' reads {named}. Add it to `files`, so that changes are noticed."
            )


def _metrics(task: Any) -> dict[tuple[str, str], str]:
    """Our name for each metric and filter. Only a mean can be rebuilt from its documents' values."""
    totals = {metric: getattr(total, "__name__", "") for metric, total in task.aggregation().items()}
    means = [metric for metric, total in totals.items() if total in ("mean", "nanmean")]
    filters = [entry["name"] for entry in task.get_config("filter_list") or [{"name": "none"}]]
    return {(m, name): m if name == "none" else f"{m},{name}" for m in means for name in filters}


def _all_items(tasks: dict[str, Any], spec: LmEval) -> list[Item]:
    items = []
    for task in tasks.values():
        group = task.task_name if len(tasks) > 1 else None
        one_answer = not getattr(task, "multiple_target", 0)
        choice = one_answer and task.get_config("output_type") == "multiple_choice"
        for number, document in enumerate(islice(task.eval_docs, spec.limit)):
            digest = digest_of(json.dumps(document, sort_keys=True, default=str))
            content = {"digest": digest, "guess": 1 / len(task.doc_to_choice(document)) if choice else None}
            name, text = f"{task.task_name}/{number}", _text(task, document)
            items.append(Item(name, text, content, group=group, parts=parts_of(Row(document, name), text)))
    return items


def _text(task: Any, document: dict[str, Any]) -> str:
    """The document's own wording, without the task's template, which no training data would hold."""
    texts = [value for value in document.values() if isinstance(value, str)]
    return max(texts, key=len, default="") or str(task.doc_to_text(document))


def _number(value: Any) -> float | None:
    return float(value) if isinstance(value, numbers.Real | np.bool_) and np.isfinite(float(value)) else None


@contextmanager
def _harness(folder: Path) -> Iterator[None]:
    """Tasks name files relative to the study, draw on the global generators, and print progress bars."""
    import torch

    states = random.getstate(), np.random.get_state()
    with chdir(folder), redirect_stderr(io.StringIO()), torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(_SEED)
        torch.manual_seed(_SEED)
        if langdetect := sys.modules.get("langdetect"):  # IFEval uses it, and it is random unless seeded.
            langdetect.DetectorFactory.seed = 0
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
