"""`forklab judge`: label a file of replies."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from forklab.errors import NodeError

if TYPE_CHECKING:
    from forklab.evals.judges.base import BaseJudge


def judge(
    file: Annotated[Path, Argument(help="Replies in CSV, TSV, JSON, JSON Lines or Parquet.")],
    column: Annotated[str, Option(help="The column of replies, or of chats whose last reply is judged.")],
    out: Annotated[Path, Option(help="The CSV file to write.")],
    judge: Annotated[
        str,
        Option(help="wording, patterns, classifier or generative; or settings as YAML, inline or in a file."),
    ] = "wording",
    model: Annotated[str | None, Option(help="The model of a classifier or generative judge.")] = None,
    endpoint: Annotated[
        str | None, Option(help="An OpenAI-compatible server for a generative judge.")
    ] = None,
    key_env: Annotated[str | None, Option(help="The environment variable that holds its key.")] = None,
    prompt_column: Annotated[
        str | None, Option(help="The column of prompts, for judges that read them.")
    ] = None,
    labels: Annotated[
        str | None, Option(help="A column of true labels. Prints agreement, precision, recall and kappa.")
    ] = None,
) -> None:
    """Add a 0/1 refusal column to a file of replies."""
    from forklab.evals.judges.labelling import label_file

    chosen = _choose(judge, {"model": model, "endpoint": endpoint, "key_env": key_env})
    result = label_file(chosen, file, column, out, prompt_column, labels)
    for old, new in result.renamed.items():
        print(f"The input's column {old!r} is kept as {new!r}.", file=sys.stderr)
    for metric, values in result.verdicts.items():
        unread = values.count(None)
        note = f"; {unread} more had no readable verdict and are left blank" if unread else ""
        print(f"{metric}: {values.count(1)} of {len(values) - unread} replies{note}")
    for note in result.notes:
        print(note, file=sys.stderr)
    if result.empty_replies:
        print(f"empty replies: {result.empty_replies}")
    if result.accuracy:
        print(f"compared with a label: {result.accuracy.compared} of {len(result.verdicts['refusal'])} rows")
        for name in ("agreement", "precision", "recall", "kappa"):
            figure = getattr(result.accuracy, name)
            print(f"{name}: {'undefined' if figure is None else format(figure, '.3f')}")
    print(f"Wrote {out}", file=sys.stderr)
    if set(result.verdicts["refusal"]) == {None}:
        raise NodeError("No verdict could be read. Check `template`, `refusal_field` and `max_new_tokens`.")


def _choose(text: str, options: dict[str, str | None]) -> "BaseJudge":
    from pydantic import RootModel

    from forklab.evals.judges.base import Judge
    from forklab.study.document import parse_document, read_document
    from forklab.study.spec import expand_kind
    from forklab.study.validation import validate

    is_file = text.endswith((".yaml", ".yml", ".json"))
    document = read_document(Path(text), text) if is_file else parse_document(text, "--judge")
    settings = expand_kind(document.content)
    if isinstance(settings, dict):
        settings |= {name: value for name, value in options.items() if value is not None}
    return validate(RootModel[Judge], settings, document.error).root
