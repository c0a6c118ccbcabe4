"""A stage's `data`: one source, a weighted mix, or a sequence of those."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from forklab.study.spec import NonNegative, Positive, Spec


def _as_weights(value: Any) -> Any:
    return {value: 1} if isinstance(value, str) else value


class Phase(Spec):
    """One part of a sequence."""

    data: Annotated[
        dict[str, NonNegative], BeforeValidator(_as_weights, json_schema_input_type=dict[str, float] | str)
    ]
    """A source, or sources and their weights."""
    share: Positive = 1.0
    """This part's length, relative to the others."""

    def model_post_init(self, _context: Any) -> None:
        if not any(self.data.values()):
            raise ValueError("a mix needs at least one source with a weight above 0")

    @property
    def weights(self) -> dict[str, float]:
        total = sum(self.data.values())
        return {name: weight / total for name, weight in self.data.items() if weight}


def _as_phases(value: Any) -> Any:
    parts = value if isinstance(value, list | tuple) else [value]
    spelt_out = [isinstance(part, Phase) or (isinstance(part, dict) and "data" in part) for part in parts]
    return [part if whole else {"data": part} for part, whole in zip(parts, spelt_out, strict=True)]


_Part = Phase | dict[str, float] | str
Mix = Annotated[
    tuple[Phase, ...],
    Field(min_length=1),
    BeforeValidator(_as_phases, json_schema_input_type=_Part | list[_Part]),
]


def source_shares(mix: tuple[Phase, ...]) -> dict[str, float]:
    """Each source's part of the whole stage, in order of first use."""
    total, shares = sum(phase.share for phase in mix), dict[str, float]()
    for phase in mix:
        for name, weight in phase.weights.items():
            shares[name] = shares.get(name, 0) + weight * phase.share / total
    return shares


def describe_mix(mix: tuple[Phase, ...]) -> str:
    total = sum(phase.share for phase in mix)
    parts = []
    for phase in mix:
        weights = phase.weights
        words = " + ".join(
            f"{100 * w:.3g}% {name}" if len(weights) > 1 else name for name, w in weights.items()
        )
        parts.append(words if len(mix) == 1 else f"{words} ({100 * phase.share / total:.3g}%)")
    return ", then ".join(parts)
