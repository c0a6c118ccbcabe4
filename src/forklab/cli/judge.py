"""`forklab judge`: score a file of replies."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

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
        Option(help="A kind, such as wording or pairwise; or its settings as YAML, inline or in a file."),
    ] = "wording",
    model: Annotated[str | None, Option(help="The model of a judge that needs one.")] = None,
    endpoint: Annotated[str | None, Option(help="An OpenAI-compatible server that runs the model.")] = None,
    key_env: Annotated[str | None, Option(help="The environment variable that holds its key.")] = None,
    prompt_column: Annotated[
        str | None, Option(help="The column of prompts, for judges that read them.")
    ] = None,
    labels: Annotated[
        str | None, Option(help="A column of true labels. Prints agreement and kappa, or correlations.")
    ] = None,
    against: Annotated[str | None, Option(help="The column of the other replies, for pairwise.")] = None,
) -> None:
    """Score a file of replies, and compare the scores with your labels."""
    from forklab.evals.judges.labelling import label_file

    chosen = _choose(judge, {"model": model, "endpoint": endpoint, "key_env": key_env})
    result = label_file(chosen, file, column, out, prompt_column, labels, against)
    for old, new in result.renamed.items():
        print(f"The input's column {old!r} is kept as {new!r}.", file=sys.stderr)
    for metric, values in result.verdicts.items():
        print(f"{metric}: {_summary(values, chosen.label_kind() == 'verdict')}")
    for line in _pair_lines(result.detail):
        print(line)
    for note in result.notes:
        print(note, file=sys.stderr)
    if result.empty_replies:
        print(f"empty replies: {result.empty_replies}")
    main = result.verdicts[chosen.metric_names()[0]]
    if result.figures:
        print(f"compared with a label: {result.compared} of {len(main)} rows")
        for name, figure in result.figures.items():
            print(f"{name}: {'undefined' if figure is None else format(figure, '.3f')}")
    print(f"Wrote {out}", file=sys.stderr)
    if set(main) == {None}:
        raise NodeError(f"No verdict could be read. {chosen.when_unreadable}".strip())


def _summary(values: list[float | None], are_verdicts: bool) -> str:
    known = [value for value in values if value is not None]
    unread = len(values) - len(known)
    note = f"; {unread} more had no readable verdict and are left blank" if unread else ""
    if are_verdicts:
        return f"{known.count(1)} of {len(known)} replies{note}"
    mean = format(sum(known) / len(known), ".4g") if known else "undefined"
    return f"mean {mean} over {len(known)} replies{note}"


def _pair_lines(detail: dict[str, Any]) -> Iterator[str]:
    if not detail:
        return
    from forklab.stats.replies import PREFERENCES, Preferences

    found = Preferences(**detail.get(PREFERENCES, {}))
    if found.judged:
        places = f"the first reply in {found.favoured_first} and the second in {found.favoured_second}"
        yield f"of {found.judged} pairs, the order favoured {places}"
        yield f"the longer reply won {found.longer_won} pairs, and the shorter {found.shorter_won}"


def _choose(text: str, options: dict[str, str | None]) -> "BaseJudge":
    from pydantic import RootModel

    from forklab.evals.judges.base import Judge
    from forklab.kinds import JUDGES
    from forklab.study.document import parse_document, read_document, validate
    from forklab.study.spec import expand_kind

    is_file = text.endswith((".yaml", ".yml", ".json"))
    document = read_document(Path(text), text) if is_file else parse_document(text, "--judge")
    settings = expand_kind(document.content)
    if isinstance(settings, dict) and settings.get("kind") in JUDGES.names():
        given = {name: value for name, value in options.items() if value is not None}
        settings = JUDGES.load(settings["kind"]).with_model(settings, given)
    return validate(RootModel[Judge], settings, document.error).root
