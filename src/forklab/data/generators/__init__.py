"""The data sources that make their own rows: `{generator: NAME, rows: N, options: {...}}`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from forklab.data.generators.problems import ProblemOptions, problem_rows
from forklab.data.generators.village import VillageOptions, village_row
from forklab.data.generators.village_windows import WindowOptions, window_rows
from forklab.errors import InputError, suggest
from forklab.randomness import stream
from forklab.study.sources import GeneratedSource
from forklab.study.spec import Spec
from forklab.study.validation import validate

Rows = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Generator:
    options: type[Spec]
    rows: Callable[[Any, int, int], Rows]  # options, count, seed
    version: int  # raise it whenever the same options would give other rows


def _village(options: VillageOptions, count: int, seed: int) -> Rows:
    rng = stream("village", options.part, seed)
    return (village_row(options, rng) for _ in range(count))


GENERATORS = {
    "village": Generator(VillageOptions, _village, version=1),
    "village-windows": Generator(WindowOptions, window_rows, version=1),
    "problems": Generator(ProblemOptions, problem_rows, version=1),
}


def generate(source: GeneratedSource) -> Rows:
    generator, options = _look_up(source)
    return generator.rows(options, source.rows, source.seed)


def generator_identity(source: GeneratedSource) -> dict[str, Any]:
    generator, options = _look_up(source)
    return {"options": options.model_dump(mode="json"), "version": generator.version}


def _look_up(source: GeneratedSource) -> tuple[Generator, Spec]:
    if source.generator not in GENERATORS:
        raise InputError(
            f"there is no generator '{source.generator}'. {suggest(source.generator, GENERATORS)}"
        )
    generator = GENERATORS[source.generator]
    return generator, validate(
        generator.options,
        source.options,
        lambda place, problem: InputError(f"{'.'.join(map(str, ('options', *place)))}: {problem}"),
    )
