"""Rules that a reply passes or fails: JSON, a schema, a pattern, an expected text or a length."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forklab.data.layouts.turns import json_field
from forklab.data.rows import Row, column_text, excerpt
from forklab.errors import InputError, suggest
from forklab.evals.generation import ScorerEval
from forklab.evals.judges import bounded_regex
from forklab.evals.judges.base import BaseJudge, Exchange, Judgement, Scoring, read_pass
from forklab.study.evals import Direction
from forklab.study.keying import Files
from forklab.study.spec import Name, Spec, Whole, as_list
from forklab.tasks.reasoning import after_reasoning
from forklab.wording import code, some

_OPTIONS = {"name", "negate", "ignore_case", "fenced"}
_FENCE = re.compile(r"```(?:json)?\s*(.*)```", re.DOTALL | re.IGNORECASE)


class Column(Spec):
    """A value that each row gives for itself."""

    column: str


def _text_or_column(value: Any) -> Any:
    if isinstance(value, dict):
        return Column.model_validate(value)
    if not isinstance(value, str | Column):
        raise ValueError(f"expected text (quote it) or {{column: NAME}}, but found {excerpt(value)}")
    return value


def _schema_or_column(value: Any) -> Any:
    if not isinstance(value, dict | Column):
        raise ValueError("expected a JSON Schema or {column: NAME}. Name a file with `schema_file`")
    if isinstance(value, Column) or set(value) == {"column"}:
        return Column.model_validate(value)
    try:
        return json.loads(json.dumps(value))
    except TypeError as error:  # YAML also has dates.
        raise ValueError(f"the schema holds a value that JSON lacks ({error}). Quote it") from None


Expected = Annotated[str | Column, BeforeValidator(_text_or_column)]


class Check(Spec):
    """One rule. The bare word `json` stands for `{json: true}`."""

    is_json: Literal[True] | None = Field(default=None, alias="json")
    """The whole reply is JSON."""
    fits: Annotated[dict[str, Any] | Column, BeforeValidator(_schema_or_column)] | None = Field(
        default=None, alias="schema"
    )
    """The whole reply is JSON that fits this JSON Schema."""
    schema_file: Files = Field(default=(), max_length=1)
    """The whole reply is JSON that fits the JSON Schema in this file."""
    regex: Expected | None = None
    """This Python regular expression matches somewhere in the reply."""
    equals: Expected | None = None
    """The reply is this text, apart from white space at the ends of either."""
    contains: Expected | None = None
    min_words: Whole | None = None
    max_words: Whole | None = None
    min_chars: Whole | None = None
    max_chars: Whole | None = None
    name: Name | None = None
    """The name of this check's metric. The rule's key unless given."""
    negate: bool = False
    """The reply passes if it breaks the rule."""
    ignore_case: bool = False
    """For `regex`, `equals` and `contains`."""
    fenced: bool = False
    """Also accept JSON inside one Markdown code block that is the whole reply."""

    def rules(self) -> dict[str, Any]:
        fields = type(self).model_fields
        given = ((name, value) for name, value in self if name not in _OPTIONS and value not in (None, ()))
        return {fields[name].alias or name: value for name, value in given}

    @model_validator(mode="after")
    def _one_sound_rule(self) -> Self:
        rules = self.rules()
        if len(rules) != 1:
            raise ValueError("give one rule in each check, as in [json, {contains: name}, {max_words: 50}]")
        if self.ignore_case and not rules.keys() & {"regex", "equals", "contains"}:
            raise ValueError("`ignore_case` is for `regex`, `equals` and `contains`; remove it")
        if self.fenced and not rules.keys() & {"json", "schema", "schema_file"}:
            raise ValueError("`fenced` is for `json` and `schema`; remove it")
        if not (self.schema_file or self.reads_row()):
            try:
                self.test(Row({}, ""), Path())
            except InputError as error:
                raise ValueError(str(error)) from None
        return self

    def reads_row(self) -> bool:
        return any(isinstance(value, Column) for value in self.rules().values())

    def test(self, row: Row, folder: Path) -> Callable[[str], bool]:
        """A test of whether a reply to this row keeps the rule."""
        ((rule, value),) = self.rules().items()
        where = ""
        if isinstance(value, Column):
            where = row.where(value.column)
            is_schema = rule == "schema"
            value = json_field(row.need(value.column), where) if is_schema else column_text(row, value.column)
        elif rule == "schema_file":
            where, value = value[0], _read_schema(folder / Path(value[0]).expanduser())
        try:
            return self._test(rule, value)
        except InputError as error:
            raise InputError(f"{where}: {error}" if where else str(error)) from None

    def _test(self, rule: str, value: Any) -> Callable[[str], bool]:
        fold = str.casefold if self.ignore_case else str
        if rule in ("regex", "contains") and not value:
            raise InputError(f"an empty `{rule}` would match every reply. Give it some text.")
        match rule:
            case "json":
                return lambda reply: self._holds_json(reply, lambda _: True)
            case "schema" | "schema_file":
                fits = compile_schema(json.dumps(value))
                return lambda reply: self._holds_json(reply, fits)
            case "regex":
                _check_pattern(value)
                return lambda reply: bounded_regex.search(value, reply, self.ignore_case)
            case "equals":
                return lambda reply: fold(reply) == fold(value.strip())
            case "contains":
                return lambda reply: fold(value) in fold(reply)
        size = (lambda reply: len(reply.split())) if rule.endswith("words") else len
        return lambda reply: size(reply) >= value if rule.startswith("min") else size(reply) <= value

    def _holds_json(self, reply: str, fits: Callable[[Any], bool]) -> bool:
        block = _FENCE.fullmatch(reply) if self.fenced else None
        try:
            value = parse_json(block[1] if block else reply)
        except ValueError:
            return False
        return fits(value)


def _check_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{excerpt(pattern)} is not a regular expression ({error}). Correct it.") from None


def _read_schema(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read a JSON Schema from {path} ({error}). Correct the file.") from None


def _expand_word(value: Any) -> Any:
    if isinstance(value, str) and value != "json":
        hint = suggest(value, ["json"])
        raise ValueError(f"'{value}' is no check by itself. Write a rule like {{contains: TEXT}}. {hint}")
    return {"json": True} if value == "json" else value


_Check = Annotated[Check, BeforeValidator(_expand_word, json_schema_input_type=Check | Literal["json"])]


class CheckJudge(BaseJudge):
    """A reply passes if it passes all the checks."""

    metrics: ClassVar[tuple[str, ...]] = ("pass_rate",)

    kind: Literal["check"] = "check"
    checks: Annotated[
        tuple[_Check, ...],
        Field(min_length=1),
        BeforeValidator(as_list, json_schema_input_type=_Check | list[_Check]),
    ]
    """One check or several. With several, each also has a metric of its own."""
    skip_reasoning: bool = False
    """Check only what follows a `<think>` block."""

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        names = [*self.metrics, *self._names()]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"two metrics are called '{repeated[0]}'; give a check another `name`")
        return self

    def _names(self) -> list[str]:
        """Each check's metric. A rule that comes again is numbered, as in `contains` and `contains2`."""
        names, seen = [], Counter[str]()
        for check in self.checks:
            (rule,) = check.rules()
            seen[rule] += not check.name
            names.append(check.name or f"{rule}{seen[rule] if seen[rule] > 1 else ''}")
        return names

    def metric_names(self) -> tuple[str, ...]:
        return (
            (*self.metrics, *self._names()) if len(self.checks) > 1 or self.checks[0].name else self.metrics
        )

    def read_label(self, value: Any, where: str) -> float:
        return float(read_pass(value, where))

    def reads_row(self) -> bool:
        return any(check.reads_row() for check in self.checks)

    def check_row(self, row: Row) -> None:
        for check in self.checks:
            if check.reads_row():
                check.test(row, Path())

    def check_tools(self, folder: Path) -> None:
        self.scoring(folder)

    def scoring(self, folder: Path) -> Scoring:
        fixed = [None if check.reads_row() else check.test(Row({}, ""), folder) for check in self.checks]

        def passes(exchange: Exchange, slow: list[str]) -> list[float | None]:
            reply = (after_reasoning(exchange.reply) if self.skip_reasoning else exchange.reply).strip()
            passed: list[float | None] = []
            for check, test in zip(self.checks, fixed, strict=True):
                try:
                    passed.append(float((test or check.test(exchange.row, folder))(reply) != check.negate))
                except TimeoutError as pattern:
                    slow.append(str(pattern))
                    passed.append(None)
            return [0.0 if 0 in passed else None if None in passed else 1.0, *passed]

        def score(exchanges: Sequence[Exchange], cache: Path | None) -> Judgement:
            slow: list[str] = []
            table = [passes(exchange, slow) for exchange in exchanges]
            notes = tuple(
                f"The pattern {excerpt(pattern)} took over {bounded_regex.CPU_SECONDS:g} s on {count:,} of "
                "the replies, and gives them no verdict. Rewrite it with no repeat inside a repeat."
                for pattern, count in Counter(slow).most_common(3)
            )
            names = enumerate(self.metric_names())
            return Judgement({name: [row[at] for row in table] for at, name in names}, notes)

        return score


class CheckEval(ScorerEval, CheckJudge):
    """The share of replies that pass all the checks."""

    kind: Literal["check"]

    def definition(self, metric: str) -> str:
        names = self._names() if metric == self.metric else [metric]
        checks = f"{'check' if len(names) == 1 else 'checks'} {some(map(code, names))}"
        return f"the share of replies to {code(self.data)} that pass the {checks}"

    def is_rate(self, metric: str) -> bool:
        return True

    def usual_direction(self, metric: str) -> Direction | None:
        return self.better


def parse_json(text: str) -> Any:
    """Parses standard JSON, which has no NaN or Infinity. Raises ValueError."""

    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


@lru_cache(maxsize=256)
def compile_schema(text: str) -> Callable[[Any], bool]:
    """A test of whether a value fits the schema in the text, which must be whole and valid."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.jsonschema import specification_with

    try:
        schema = parse_json(text)
    except ValueError as error:
        raise InputError(f"the schema is not JSON ({error}). Correct it.") from None
    if not isinstance(schema, dict):
        raise InputError("the schema must be an object, such as {type: object, required: [name]}.")
    dialect = schema.get("$schema", Draft202012Validator.META_SCHEMA["$id"])
    if not (kind := validators.validator_for({"$schema": str(dialect)}, default=None)):
        raise InputError(f"the schema's `$schema` ({dialect!r}) is no known draft. Correct or remove it.")
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise InputError(f"the schema is not valid at {error.json_path}: {error.message}.") from None
    # A registry with no `retrieve` function fetches nothing, whereas the default registry opens any address.
    root = specification_with(dialect).create_resource(schema)
    _check_references(root, Registry().resolver_with_root(root))
    validator = kind(schema, registry=Registry())

    def fits(value: Any) -> bool:
        try:
            with bounded_regex.bounding_jsonschema():
                return bool(validator.is_valid(value))
        except (RecursionError, OverflowError):
            return False

    try:
        validator.is_valid(None)
    except RecursionError:
        raise InputError("a `$ref` of the schema leads back to itself without end. Remove it.") from None
    return fits


def _check_references(resource: Any, resolver: Any) -> None:
    from referencing.exceptions import Unresolvable

    keywords = resource.contents if isinstance(resource.contents, dict) else {}
    for target in (keywords[key] for key in ("$ref", "$dynamicRef") if key in keywords):
        try:
            resolver.lookup(target)
        except Unresolvable:
            raise InputError(
                f"the schema's `$ref` {target!r} leads to nothing within the schema, and no file or address "
                "is ever fetched. Put that part under `$defs`, and refer to it as '#/$defs/NAME'."
            ) from None
    for inner in resource.subresources():
        _check_references(inner, resolver.in_subresource(inner))
