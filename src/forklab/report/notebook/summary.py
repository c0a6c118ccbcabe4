"""What a prompt or a notebook shows of the results: the answer, and whatever casts doubt on it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from html import escape

from forklab.report.answer import answer
from forklab.stats.contrasts.sentences import Statement
from forklab.stats.results import Results
from forklab.wording import counted, some

_MOST_STATEMENTS, _MOST_ALARMS, _LONGEST_LINE = 4, 4, 400
_HINT = "See .frame(part) and .figure(name)."


def summary_text(results: Results) -> str:
    statements = answer(results)
    lines = [*_warnings(results), *map(_claim, statements[:_MOST_STATEMENTS]), _rest(statements)]
    return "\n  ".join(map(_one_line, [f"Results of {_title(results)}", *lines]))


def summary_html(results: Results) -> str:
    statements, alarms = answer(results), [alarm.message for alarm in results.alarms[:_MOST_ALARMS]]
    parts = [f"<p><b>{_safe(_title(results))}</b></p>"]
    for statement in statements[:_MOST_STATEMENTS]:
        parts += [f"<p>{_safe(_claim(statement))}</p>", _list(statement.details[:1])]
    parts += [f"<p><b>{_safe(warning)}</b></p>" for warning in _warnings(results)]
    parts += [_list(alarms), f"<p><small>{_safe(_rest(statements))}</small></p>"]
    # These classes keep a notebook from typesetting what stands between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _title(results: Results) -> str:
    design = results.design
    sizes = ((len(design.arms), "arm"), (len(results.scores.seeds), "seed"), (len(design.evals), "eval"))
    return f"{results.name}: {', '.join(counted(*size) for size in sizes)}"


def _claim(statement: Statement) -> str:
    return f"Provisional: {statement.text}" if statement.provisional else statement.text


def _warnings(results: Results) -> list[str]:
    warnings = []
    if results.failures:
        warnings.append(f"{counted(len(results.failures), 'node')} failed or could not run; see .failures.")
    if kinds := Counter(alarm.kind for alarm in results.alarms):
        warnings.append(f"{counted(kinds.total(), 'alarm')} ({some(kinds, 8)}); see .alarms.")
    return warnings


def _rest(statements: Sequence[Statement]) -> str:
    more = len(statements) - _MOST_STATEMENTS
    return f"The report has {counted(more, 'more statement')}. {_HINT}" if more > 0 else _HINT


def _list(texts: Iterable[str]) -> str:
    entries = "".join(f"<li>{_safe(text)}</li>" for text in texts)
    return entries and f"<ul>{entries}</ul>"


def _safe(text: str) -> str:
    return escape(_one_line(text))


def _one_line(text: str) -> str:
    """Cuts the middle, since a statement's caveats stand at its end."""
    text, half = "".join(each if each.isprintable() else " " for each in text), _LONGEST_LINE // 2
    return text if len(text) <= _LONGEST_LINE else f"{text[:half]} … {text[-half:]}"
