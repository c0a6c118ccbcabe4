"""How a report names arms and evals, and says how an arm differs from its control.

Text for a page puts a name in backticks, as Markdown does, and the page sets it in code style.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from forklab.stats.records import ArmInfo, Design, Difference
from forklab.wording import code, some

CODE_SPAN = re.compile(r"(?<!`)(`+)(?!`) ?(.+?) ?(?<!`)\1(?!`)")
_PART_OF_MIX = re.compile(r"(?:([\d.e+-]+)% )?([\w+-]+)")
Mix = Mapping[str, float]  # Each source's percentage, to three significant digits.


def without_backticks(text: str) -> str:
    return CODE_SPAN.sub(r"\2", text)


@dataclass(frozen=True)
class Names:
    """What a report shows beside the name of an arm or an eval."""

    arm_labels: Mapping[str, str] = field(default_factory=dict)
    eval_labels: Mapping[str, str] = field(default_factory=dict)
    controls: frozenset[str] = frozenset()

    def marked(self, arm: str) -> str:
        return f"{arm} (control)" if arm in self.controls else arm

    def arm_in_figure(self, arm: str) -> str:
        """The marked name, with the label on a second line."""
        return f"{self.marked(arm)}\n{self.arm_labels.get(arm, '')}".rstrip("\n")

    def eval_in_figure(self, name: str) -> str:
        return f"{name}\n{self.eval_labels.get(name, '')}".rstrip("\n")

    def eval_in_text(self, name: str) -> str:
        label = self.eval_labels.get(name)
        return f"{label} ({code(name)})" if label else code(name)


def names_of(design: Design) -> Names:
    return Names(
        {arm.name: arm.label for arm in design.arms if arm.label},
        {info.name: info.label for info in design.evals if info.label},
        frozenset(arm.control for arm in design.arms if arm.control),
    )


def describe_arm(arm: ArmInfo) -> str:
    """How it differs from its control, such as "`window`: without `web`". Empty for a control."""
    return "; ".join(f"{code(found.place)}: {describe_difference(found)}" for found in arm.differences)


def describe_difference(found: Difference) -> str:
    if found.setting == "data" and (before := _read_mix(found.control)) and (after := _read_mix(found.value)):
        return _describe_mix_change(before, after)
    if found.setting == "skip":
        return "skipped" if found.value == "true" else "not skipped"
    return f"{code(found.setting)} {found.control} → {found.value}"


def _read_mix(text: str) -> Mix:
    """Reads "75% web + 25% safety", as records hold it. Empty for other data, such as a mix in phases."""
    parts = [_PART_OF_MIX.fullmatch(part) for part in text.split(" + ")]
    if not all(parts):
        return {}
    shares = {part[2]: float(part[1] or 100) for part in parts if part}
    return {name: share for name, share in shares.items() if share}


def _describe_mix_change(before: Mix, after: Mix) -> str:
    added = [name for name in after if name not in before]
    removed = [name for name in before if name not in after]
    kept = [name for name in before if name in after]
    moved = [name for name in kept if before[name] != after[name]]
    new = some(code(name) if after[name] == 100 else f"{after[name]:g}% {code(name)}" for name in added)
    if added and (not moved or len([*removed, *moved]) == 1):
        return (
            f"{new} in place of {some(map(code, [*removed, *moved]))}" if removed or moved else f"with {new}"
        )
    rescaled = _in_proportion(before, after, kept) and bool(added or removed)
    # Raising one source lowers all the others, which is no change of their own.
    alone = [name for name in moved if _in_proportion(before, after, set(kept) - {name})]
    if len(alone) == 1 or (alone and len(kept) == 2):
        moved = [max(alone, key=lambda name: after[name] / before[name])]
    moved.sort(key=lambda name: -abs(after[name] - before[name]))
    parts = [f"without {some(map(code, removed))}"] if removed else []
    if added:
        parts.append(f"with {new} added")
    if moved and not rescaled:
        parts.append(some(f"{code(name)} from {before[name]:g}% to {after[name]:g}%" for name in moved))
    return ", ".join(parts) or "the same sources, listed in another order"


def _in_proportion(before: Mix, after: Mix, sources: Iterable[str]) -> bool:
    """Whether one factor takes these sources from one mix to the other, given that both are rounded."""

    def error(share: float) -> float:
        return 0.5 * 10 ** (math.floor(math.log10(share)) - 2)

    pairs = [(before[name], after[name]) for name in sources]
    least = max(((new - error(new)) / (old + error(old)) for old, new in pairs), default=0)
    return all(least <= (new + error(new)) / (old - error(old)) for old, new in pairs)
