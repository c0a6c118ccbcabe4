"""From a file or a bundled name to a checked study with all its arms."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from forklab.errors import InputError, suggest
from forklab.study.arms import NULL_ARM, Arm, differences, expand_arms, with_inherited
from forklab.study.checkpoint_rules import check_saved_runs
from forklab.study.contrasts import parse_point
from forklab.study.document import Document, read_document, validate
from forklab.study.ladder import check_ladder, rungs_of, seed_offset, with_other_shared_runs, with_rung
from forklab.study.mix_arms import search_arms, start_of_search, with_mix_arms
from forklab.study.mixes import SearchState
from forklab.study.overrides import apply_settings, merge
from forklab.study.references import check_arm, check_inherited, check_measurements, check_names
from forklab.study.saved_runs import with_checkpoints
from forklab.study.schema import Rung, StudyFile

BUNDLED = Path(__file__).parents[1] / "studies"
PINS_ENDING = ".forklab.lock"
StudyLike = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class Origin:
    """The output folder that a study is run again from, and what its first run read."""

    name: str
    commits: dict[str, dict[str, str]]  # The Hub commits, as in a file of pins.
    inputs: dict[str, str]  # The digest of each file.
    exact: bool  # Whether the settings are unchanged, so that any other input is a mistake.


@dataclass(frozen=True)
class Study:
    file: StudyFile
    arms: tuple[Arm, ...]
    folder: Path  # what its paths are relative to
    document: Document
    seed_counts: dict[str, int]  # Under `until`, an arm that is settled has fewer than the others.
    pins: Path  # The file of its Hub commits. A bare name is a file in the store.
    checkpoint_notes: tuple[str, ...] = ()  # On `checkpoints` that were passed over, and unfinished runs.
    doublings: tuple[int, ...] = ()  # The numbers of seeds after which `until` doubled the shared runs.
    origin: Origin | None = None
    search: SearchState | None = None
    rung: Rung | None = None  # In a ladder, the size that the fields above describe.
    smaller: tuple["Study", ...] = ()  # The sizes that are done, each with the arms that ran at it.
    larger: tuple["Study", ...] = ()  # The sizes to come, each still with every arm.

    def seeds(self, arm: str | None = None) -> tuple[int, ...]:
        """Those of one arm or of any: the file's, and then the numbers that follow them."""
        if self.file.checkpoints:
            own = (
                [*each.runs][: self.seed_counts[each.name]] for each in self.arms if arm in (None, each.name)
            )
            found = {seed for seeds in own for seed in seeds}
            return tuple(seed for seed in self.file.seeds if seed in found)
        count, given = self.seed_counts[arm] if arm else max(self.seed_counts.values()), self.file.seeds
        return (*given, *range(max(given) + 1, max(given) + 1 + count))[:count]

    def fixed_arms(self) -> tuple[Arm, ...]:
        """The arms that the file alone decides. A search's other arms depend on its results."""
        return self.arms[:1] if self.search else self.arms

    def doubled_after(self, seeds: int) -> "Study":
        """The study with twice the runs of its shared stages, if each of the present runs has a seed."""
        runs = [stage.shared for arm in self.arms for stage in arm.recipe.stages.values() if stage.shared > 1]
        if not runs or seeds < min(runs) << len(self.doublings):
            return self
        return replace(self, doublings=(*self.doublings, seeds))

    def seat(self, seed: int) -> tuple[int, int]:
        """Which set of the shared stages' runs a seed is dealt to, and how many seeds it had by then."""
        number = self.seeds().index(seed)
        if self.file.search:  # A mix that suits one pretraining must not be confirmed on that one.
            return (0, number - 1) if number else (1, 0)
        return _seats(self.doublings, len(self.seeds()))[number]


@cache
def _seats(doublings: tuple[int, ...], seeds: int) -> list[tuple[int, int]]:
    filled, seats = [0], []
    for number in range(seeds):
        if number in doublings:
            filled += [0] * len(filled)
        emptiest = filled.index(min(filled))
        seats.append((emptiest, filled[emptiest]))
        filled[emptiest] += 1
    return seats


def bundled_studies() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in BUNDLED.glob("*.yaml")))


def load_study(study: StudyLike, settings: Mapping[str, Any] | None = None, null: bool = False) -> Study:
    """`study` is a file, a bundled study's name, or the contents of a file as a mapping."""
    if isinstance(study, Mapping):
        document, folder, pins = Document("the study", dict(study)), Path.cwd(), None
    else:
        path = find_study(study)
        document, folder = read_document(path, str(study)), path.absolute().parent
        pins = (Path() if folder == BUNDLED else folder) / f"{path.stem}{PINS_ENDING}"
        # A bundled study that names a file means one of the user's.
        folder = Path.cwd() if folder == BUNDLED else folder
    return load_document(document, folder, pins, settings, null)


def load_document(
    document: Document,
    folder: Path,
    pins: Path | None = None,
    settings: Mapping[str, Any] | None = None,
    null: bool = False,
) -> Study:
    if not isinstance(document.content, dict):
        raise InputError(
            f"{document.name} is not a study: it needs the keys name, base and stages. See `forklab init`."
        )
    document = apply_settings(document, settings or {}, folder)
    if rungs := rungs_of(document):
        if not null:
            return _first_size(document, rungs, folder, pins)
        # The verdict rests on the last size, so that is where a null study looks for noise.
        document = with_rung(document, len(rungs) - 1, rungs[-1], folder)
        document = replace(document, content=document.content | {"ladder": []})
    loaded = _check(document, folder, pins)
    return _check(_null_study(loaded), folder, loaded.pins) if null else loaded


def find_study(study: str | Path) -> Path:
    if Path(study).is_file():
        return Path(study)
    bundled = bundled_studies()
    if str(study) not in bundled:
        raise InputError(f"'{study}' is neither a file nor a bundled study. {suggest(str(study), bundled)}")
    return bundled[str(study)]


def _check(document: Document, folder: Path, pins: Path | None) -> Study:
    written, (document, found) = document, with_checkpoints(document, folder, pins)
    file = validate(StudyFile, document.content, document.error)
    check_names(file, document)
    if file.ablate or file.search:
        document = with_mix_arms(file, document)
        file = validate(StudyFile, document.content, document.error)
    arms = []
    for arm, blame in expand_arms(file, document):
        arm = replace(arm, runs=found.of_arm(arm.family, file.seeds)) if found else arm
        check_arm(arm, file, blame)
        arms.append(with_inherited(arm, blame))
    check_inherited(arms, document)
    check_measurements(file, arms, document)
    check_saved_runs(file, arms, document.error)
    _check_until(file, document)
    seeds = file.looks()[0] if file.until else len(file.seeds)
    pins = pins or Path(f"{file.name}{PINS_ENDING}")
    counts = {arm.name: len(arm.runs) or seeds for arm in arms}
    if file.search:
        start = start_of_search(file.search, arms[0])
        outline, counts = search_arms(file, arms[0], start, outline=True)
        return Study(file, outline, folder, written, counts, pins, search=start)
    return Study(
        file, tuple(arms), folder, written, counts, pins, checkpoint_notes=found.notes if found else ()
    )


def _first_size(document: Document, rungs: tuple[Rung, ...], folder: Path, pins: Path | None) -> Study:
    sized = [with_rung(document, at, rung, folder) for at, rung in enumerate(rungs)]
    sizes = [last := _check(sized[-1], folder, pins)]
    for at, (rung, own) in enumerate(zip(rungs[:-1], sized, strict=False)):
        offset = seed_offset(last.file, at)
        seeds = rung.seeds or [seed + offset for seed in last.seeds()]
        study = _check(replace(own, content=own.content | {"seeds": seeds, "until": None}), folder, pins)
        sizes.insert(at, replace(study, arms=tuple(with_other_shared_runs(a, offset) for a in study.arms)))
    check_ladder(rungs, [study.file for study in sizes], [study.arms for study in sizes], document)
    first, *larger = (
        replace(study, rung=rung, document=replace(study.document, content=document.content))
        for study, rung in zip(sizes, rungs, strict=True)
    )
    return replace(first, larger=tuple(larger))


def _check_until(file: StudyFile, document: Document) -> None:
    if file.until and not file.contrasts:
        raise document.error(("until",), "there is no question to decide. Add one under `contrasts`.")
    if file.until and len(file.seeds) > file.until.max_seeds:
        problem = f"`seeds` already lists {len(file.seeds)}. Raise this, or list fewer."
        raise document.error(("until", "max_seeds"), problem)
    for name, contrast in file.contrasts.items() if file.until else ():
        if any(point.progress and point.level is None for point in map(parse_point, contrast.stages())):
            problem = "`auto` moves with every seed that `until` adds. Give the level as a number."
            raise document.error(("contrasts", name), problem)


def _null_study(study: Study) -> Document:
    """The control against itself, with the data reshuffled in the first stage at which any arm differs."""
    if study.file.checkpoints and study.file.checkpoints.has("arm"):
        raise InputError("A null study reshuffles the control, which forklab cannot do with `checkpoints`.")
    by_name = {arm.name: arm for arm in study.arms}
    control = next(arm for arm in study.arms if arm.control is None)
    pairs = [(arm, by_name[arm.control]) for arm in study.arms if arm.control]
    places = {change[0] for pair in pairs for change in differences(*pair)}
    stages = {name: s for name, s in control.recipe.stages.items() if s.trained and not s.skip}
    forks = [name for name in stages if name in places]
    forks = forks or [name for name in stages if not stages[name].shared]
    if not forks:
        raise InputError(
            "A null study reshuffles a stage that forklab trains for each seed, and this study has none."
        )
    changes = study.file.arms.get(control.family) or {}
    reshuffle = {forks[0]: {"reshuffle": stages[forks[0]].reshuffle + 1}}
    contrasts = {
        name: {key: value for key, value in contrast.items() if key not in ("arm", "against")}
        for name, contrast in study.document.content.get("contrasts", {}).items()
        if not study.file.contrasts[name].needs_named_arms
    }
    content = study.document.content | {
        "name": f"{study.file.name[:59]}-null",
        "description": f"A null study: its arms differ only in the order of the data in '{forks[0]}', so any "
        "difference between them is noise.",
        "arms": {control.family: changes, NULL_ARM: merge(changes, reshuffle)},
        "control": control.family,
        "contrasts": contrasts,
    }
    if study.file.ablate or study.file.search:
        content |= {"ablate": None, "search": None, "seeds": list(study.file.seeds)}
    return replace(study.document, content=content)
