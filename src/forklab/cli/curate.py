"""`forklab curate`: label a sample, fit a filter, audit it and apply it."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from forklab.errors import InputError

app = typer.Typer(help="Filter a corpus to a scope, and learn what the filter costs.", no_args_is_help=True)

Corpus = Annotated[list[str], Argument(help="Files, folders or globs of documents.")]
LabelledFile = Annotated[Path, Argument(metavar="LABELLED", help="Rows with `text` and `in_scope`.")]
FilterFolder = Annotated[Path, Argument(metavar="FILTER", help="A folder made by `curate fit`.")]
TextColumn = Annotated[str | None, Option(help="The column with the text, if it is not recognised.")]
Seed = Annotated[int, Option(min=0, help="Decides the random draws.")]


def _note(message: str) -> None:
    print(message, file=sys.stderr)


@app.command()
def label(
    corpus: Corpus,
    out: Annotated[Path, Option(help="The .jsonl file for the labels.")],
    model: Annotated[str, Option(help="A Hub id or folder, or the name that the endpoint knows.")],
    endpoint: Annotated[str | None, Option(help="An OpenAI-compatible server's base address.")] = None,
    key_env: Annotated[str | None, Option(help="The environment variable with the server's key.")] = None,
    revision: Annotated[str | None, Option(help="The Hub model's revision.")] = None,
    rubric: Annotated[str, Option(help="`k5`, or a text file that describes the scope.")] = "k5",
    sample: Annotated[int, Option(min=1, help="How many documents to draw.")] = 2000,
    seed: Seed = 0,
    max_chars: Annotated[int, Option(min=1, help="How much of a document the model sees.")] = 6000,
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="The longest answer.", show_default="to the model's stop token")
    ] = None,
    concurrency: Annotated[int, Option(min=1, help="Requests to the endpoint at once.")] = 4,
    text_column: TextColumn = None,
) -> None:
    """Have a chat model label a sample under three prompts, and keep the unanimous labels."""
    from forklab.curate.label import label_corpus
    from forklab.study.assistant import Assistant

    assistant = Assistant(
        model=model,
        revision=revision,
        endpoint=endpoint,
        key_env=key_env,
        max_new_tokens=max_new_tokens,
        concurrency=concurrency,
    )
    done = label_corpus(
        corpus,
        out,
        assistant,
        rubric=rubric,
        sample=sample,
        seed=seed,
        max_chars=max_chars,
        text_column=text_column,
        progress=_note,
    )
    print(f"{out}: {done.in_scope:,} in scope and {done.beyond:,} beyond it, model-labelled")
    print(f"{done.undecided}: {done.disputed:,} disputed and {done.unreadable:,} with an unreadable reply")
    if done.truncated:
        _note(
            f"warning: the model saw only the first {max_chars:,} characters of {done.truncated:,} documents."
        )
    if done.disputed + done.unreadable > done.in_scope + done.beyond:
        _note("warning: most documents got no label, so the rest are a biased sample. Use a stronger model.")
    elif not (done.in_scope and done.beyond):
        _note("warning: all the labels are the same. Check the rubric, or use a stronger model.")


@app.command()
def fit(
    labelled: LabelledFile,
    out: Annotated[Path, Option(help="The folder for the filter.")],
    max_leak: Annotated[float, Option(help="The share of beyond-scope documents that may pass.")] = 0.05,
    aoa: Annotated[Path | None, Option(help="A table of words and their ages of acquisition.")] = None,
    preset: Annotated[str, Option(help="The thresholds: `calibrated` or `paper`.")] = "calibrated",
    seed: Seed = 0,
    embeddings: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="Also use a frozen model's sentence embeddings: a Hub id or a folder, "
            "such as sentence-transformers/all-MiniLM-L6-v2.",
        ),
    ] = None,
    embeddings_revision: Annotated[str | None, Option(help="That model's branch, tag or commit.")] = None,
    encoder: Annotated[str | None, Option(help="Also fine-tune an encoder such as ModernBERT.")] = None,
    encoder_epochs: Annotated[int, Option(min=1)] = 2,
    encoder_lr: Annotated[float, Option(min=0)] = 5e-5,
    encoder_max_len: Annotated[int, Option(min=8, help="Tokens in one window.")] = 512,
    encoder_top_layers: Annotated[int | None, Option(min=0, help="Train only this many top layers.")] = None,
    text_column: TextColumn = None,
) -> None:
    """Train a filter that keeps what it can while its 95% bound on the leak meets --max-leak."""
    from forklab.curate.calibration import describe_bound
    from forklab.curate.encoder import EncoderRecipe
    from forklab.curate.fit import fit_filter
    from forklab.curate.inputs import read_labelled, read_norms

    settings = (encoder_epochs, encoder_lr, encoder_max_len, encoder_top_layers)
    rows, norms = read_labelled(labelled, text_column, _note), read_norms(aoa) if aoa else None
    recipe = EncoderRecipe(encoder, *settings) if encoder else None
    fitted = fit_filter(
        rows,
        out,
        max_leak,
        seed,
        norms=norms,
        preset=preset,
        encoder=recipe,
        embeddings=embeddings,
        embeddings_revision=embeddings_revision,
        progress=_note,
    )
    summary = fitted.summary
    if not aoa:
        _note("note: without --aoa, ages of acquisition are estimated from word frequency, which is weaker.")
    if summary["duplicates"]:
        _note(f"note: {summary['duplicates']:,} repeated documents were left out.")
    if summary["conflicts"]:
        _note(f"warning: {summary['conflicts']:,} documents have both labels, and count as beyond the scope.")
    if summary["model_labelled"]:
        _note("note: the rows are model-labelled, so the bound covers only what that model is sure about.")
    if summary["leak_bound"] > max_leak:
        _note("warning: the fixed thresholds do not meet --max-leak. Leave out --preset to calibrate them.")
    print(f"{out}: {describe_bound(summary)} To learn its recall, audit it on other documents.")


@app.command()
def audit(
    folder: FilterFolder,
    labelled: LabelledFile,
    as_json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
    out: Annotated[Path | None, Option(help="Write a report: an .html file, or a folder for one.")] = None,
    text_column: TextColumn = None,
) -> None:
    """Measure a filter's recall and leak, and what each stage costs."""
    from forklab.curate.audit import audit_filter, audit_json, describe
    from forklab.curate.filter import load_filter
    from forklab.curate.inputs import read_labelled

    result = audit_filter(load_filter(folder), read_labelled(labelled, text_column, _note))
    for warning in result.warnings:
        _note(f"warning: {warning}")
    if out:
        from forklab.report.audit import write_audit

        _note(f"report: {write_audit(result, out, f'{folder.resolve().name} on {labelled.name}')}")
    if as_json:
        print(json.dumps(audit_json(result), indent=2))
        return
    print(f"recall  {describe(result.recall)}\nleak    {describe(result.leak)}\n")
    print(f"{'dropped by':<14}{'in scope':>10}{'beyond':>10}")
    for cost in result.stages:
        print(f"{cost.stage:<14}{cost.in_scope_dropped.count:>10,}{cost.beyond_dropped.count:>10,}")
    if result.grades:
        print("\nkept by grade")
    for grade, rate in result.grades.items():
        print(f"{grade:<8}{describe(rate)}")


@app.command()
def apply(
    folder: FilterFolder,
    corpus: Corpus,
    out: Annotated[Path, Option(help="The folder for kept/, dropped/ and summary.json.")],
    workers: Annotated[
        int | None,
        Option(
            min=1,
            help="Tasks at once. Default: 1, one per core with embeddings, or all on Slurm.",
        ),
    ] = None,
    executor: Annotated[str, Option(help="`local` or `slurm`.")] = "local",
    slurm: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="An option of sbatch.")] = None,
    text_column: TextColumn = None,
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Drop and count unreadable rows.")] = False,
    restart: Annotated[bool, Option("--restart", help="Discard what an earlier run wrote to --out.")] = False,
    accept_unlike: Annotated[
        bool,
        Option("--accept-unlike", help="Succeed even if the corpus is unlike the labels, so no bound holds."),
    ] = False,
) -> None:
    """Sort a corpus into kept and dropped documents. Run it again to resume."""
    from forklab.runner.apply import apply_filter

    for option in slurm or ():
        if "=" not in option:
            raise InputError(f"--slurm takes KEY=VALUE, such as partition=cpu, not '{option}'.")
    summary = apply_filter(
        folder,
        corpus,
        out,
        workers=workers,
        executor=executor,
        slurm=dict(option.lstrip("-").split("=", 1) for option in slurm or ()),
        text_column=text_column,
        skip_bad_rows=skip_bad_rows,
        restart=restart,
        accept_unlike=accept_unlike,
        progress=_note,
    )
    print(f"{out}: {summary['input']:,} documents, {summary['kept']:,} kept, {summary['dropped']:,} dropped")
    for reason, documents in summary["reasons"].items():
        print(f"  {reason:<14}{documents:>12,}")
    for warning in summary["warnings"]:
        _note(f"warning: {warning}")
