"""One table for each family of kinds, and the plugins that add to the tables.

A kind is imported when a study first names it, so a study pays only for the kinds that it uses, and a
broken plugin harms no other study.
"""

import hashlib
import logging
import pkgutil
import re
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from forklab.errors import InputError, suggest

_plugin_versions: dict[Any, str] = {}
_plugin_files: dict[Any, dict[str, str]] = {}
_IMPORT = re.compile(rb"^\s*(?:from +(\w+)|import +([\w., ]+))", re.MULTILINE)
_entry_points = cache(metadata.entry_points)


@dataclass(frozen=True, eq=False)
class Family:
    name: str  # Plugins register under the entry point group `forklab.NAME`.
    base: str  # The class that its kinds extend.
    built_in: dict[str, str]

    def plugins(self) -> metadata.EntryPoints:
        return _entry_points().select(group=f"forklab.{self.name}")

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.built_in, *sorted(self.plugins().names)]))

    @cache  # noqa: B019
    def load(self, kind: str) -> Any:
        """A built-in kind wins over a plugin's, so that installing a package changes no study."""
        if kind in self.built_in:
            return pkgutil.resolve_name(f"forklab.{self.built_in[kind]}")
        entries = self.plugins().select(name=kind)
        if not entries:
            hint = suggest(kind, self.names())
            raise InputError(f"unknown kind '{kind}'. A plugin may provide it; if so, install it. {hint}")
        package = " and ".join(sorted(map(package_of, entries)))
        if len(entries) > 1:
            raise InputError(f"the plugins {package} both provide the kind '{kind}'. Uninstall one.")
        try:
            loaded, base = entries[kind].load(), pkgutil.resolve_name(self.base)
            if not issubclass(loaded if isinstance(loaded, type) else type(loaded), base):
                raise TypeError(f"{entries[kind].value} is not a {base.__name__}")
        except (Exception, SystemExit) as error:  # Importing a plugin runs its code.
            raise InputError(
                f"the kind '{kind}' comes from the plugin {package}, which fails to import "
                f"({type(error).__name__}: {error}). Repair or reinstall it."
            ) from None
        _plugin_versions[loaded], _plugin_files[loaded] = package, _hash_code(entries[kind])
        return loaded

    @cache  # noqa: B019
    def load_or_base(self, kind: str) -> Any:
        """For reports, which must also open where the plugin that made their records is missing."""
        try:
            return self.load(kind)
        except InputError as error:
            logging.getLogger(__name__).warning("The report lacks what '%s' adds to it: %s", kind, error)
            return pkgutil.resolve_name(self.base)


def package_of(entry: metadata.EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module


def plugin_of(kind: Any) -> str | None:
    """The name and version of the package that provided a loaded kind, or None for a built-in one."""
    return _plugin_versions.get(kind)


def plugin_files(kind: Any) -> dict[str, str]:
    """The digest of each of a plugin's files when its kind was loaded, by path. Empty for a built-in kind."""
    return _plugin_files.get(kind, {})


def plugin_identity(kind: Any) -> str | None:
    """What stands for a plugin in keys: its name, its version and a digest of its code."""
    code = hashlib.sha256("".join(plugin_files(kind).values()).encode()).hexdigest()[:24]
    return (package := plugin_of(kind)) and f"{package} {code}"


def _hash_code(entry: metadata.EntryPoint) -> dict[str, str]:
    """Covers the entry's package or module, and the plugin's other modules beside it that those import."""
    parts = entry.module.split(".")
    # A namespace package, which has no file, may be shared with other projects.
    modules = (sys.modules.get(".".join(parts[: depth + 1])) for depth in range(len(parts)))
    file = next(filter(None, (getattr(module, "__file__", None) for module in modules)), None)
    if file is None:
        return {}
    top = Path(file).parent if Path(file).stem == "__init__" else Path(file)
    shipped = {path.parts[0] for path in (entry.dist and entry.dist.files) or ()}
    among_libraries = top.parent.name in ("site-packages", "dist-packages")
    queue, digests = [top], {}
    for place in queue:
        for path in sorted(place.rglob("*")) if place.is_dir() else [place]:
            hidden = any(part.startswith((".", "__pycache__")) for part in path.relative_to(top.parent).parts)
            if hidden or path.name.endswith(("~", ".log")) or not path.is_file():
                continue
            content = path.read_bytes()
            digests[str(path)] = hashlib.sha256(content).hexdigest()
            lines = b" ".join(map(b"".join, _IMPORT.findall(content))) if path.suffix == ".py" else b""
            for name in re.findall(r"\w+", lines.decode()):
                for beside in (top.parent / name, top.parent / f"{name}.py"):
                    is_module = (beside / "__init__.py" if beside.is_dir() else beside).is_file()
                    is_own = name != "forklab" and (beside.name in shipped or not among_libraries)
                    if is_module and is_own and beside not in queue:
                        queue.append(beside)
    return digests


STAGES = Family(
    "stages",
    "forklab.study.stages:BaseStage",
    {
        "pretrain": "train.objectives.pretrain:PretrainStage",
        "sft": "train.objectives.sft:SftStage",
        "dpo": "train.objectives.dpo:DpoStage",
        "kto": "train.objectives.kto:KtoStage",
        "grpo": "train.objectives.grpo:GrpoStage",
        "world": "worlds.stage:WorldStage",
        "average": "nodes.untrained:AverageStage",
        "published": "nodes.untrained:PublishedStage",
        "command": "nodes.command:CommandStage",
        "checkpoints": "study.checkpoints:CheckpointsStage",
    },
)
SOURCES = Family(
    "sources",
    "forklab.data.sources.base:BaseSource",
    {
        "path": "data.sources.file:FileSource",
        "url": "data.sources.file:UrlSource",
        "hub": "data.sources.hub:HubSource",
        "tokens_path": "data.sources.tokens:TokenArraySource",
        "generator": "data.sources.generated:GeneratedSource",
        "world": "worlds.source:WorldSource",
    },
)
GENERATORS = Family(
    "generators",
    "forklab.data.sources.generated:BaseGenerator",
    {
        "village": "data.generators.village:VillageGenerator",
        "village-windows": "data.generators.village:WindowGenerator",
        "village-habits": "data.generators.village:HabitGenerator",
        "problems": "data.generators.problems:ProblemGenerator",
    },
)
TASKS = Family(
    "tasks",
    "forklab.study.tasks:BaseTask",
    {
        "gcd": "study.tasks:GcdTask",
        "countdown": "study.tasks:CountdownTask",
        "graded": "study.tasks:GradedTask",
    },
)
EVALS = Family(
    "evals",
    "forklab.evals.base:BaseEval",
    {
        "refusal": "evals.judges.refusal:RefusalEval",
        "likelihood": "evals.likelihood:LikelihoodEval",
        "check": "evals.judges.check:CheckEval",
        "rubric": "evals.judges.asking:RubricEval",
        "pairwise": "evals.judges.asking:PairwiseEval",
        "reward_model": "evals.judges.classifier:RewardModelEval",
        "function": "evals.judges.function:FunctionEval",
        "loss": "evals.likelihood:LossEval",
        "task": "evals.task:TaskEval",
        "choice": "evals.choice:ChoiceEval",
        "lm_eval": "evals.lm_eval:LmEval",
        "custom": "evals.judges.function:CustomEval",
        "update_norm": "evals.diagnostics:UpdateNormEval",
        "kl": "evals.diagnostics:KlEval",
        "direction": "evals.diagnostics:DirectionEval",
        "fates": "worlds.evals.fates:FatesEval",
        "policy": "worlds.evals.policy:PolicyEval",
        "geometry": "worlds.evals.geometry:GeometryEval",
        "horizon": "worlds.evals.horizon:HorizonEval",
        "probe": "evals.probe:ProbeEval",
    },
)
JUDGES = Family(
    "judges",
    "forklab.evals.judges.base:BaseJudge",
    {
        "wording": "evals.judges.refusal:WordingJudge",
        "patterns": "evals.judges.refusal:PatternJudge",
        "classifier": "evals.judges.classifier:ClassifierJudge",
        "generative": "evals.judges.asking:GenerativeJudge",
        "check": "evals.judges.check:CheckJudge",
        "rubric": "evals.judges.asking:RubricJudge",
        "pairwise": "evals.judges.asking:PairwiseJudge",
        "reward_model": "evals.judges.classifier:RewardModelJudge",
        "function": "evals.judges.function:FunctionJudge",
    },
)
CONTRASTS = Family(
    "contrasts",
    "forklab.stats.contrasts.base:BaseContrast",
    {
        "difference": "stats.contrasts.kinds:DifferenceContrast",
        "erosion": "stats.contrasts.kinds:ErosionContrast",
        "protection": "stats.contrasts.kinds:ProtectionContrast",
        "level": "stats.contrasts.kinds:LevelContrast",
        "match": "stats.contrasts.kinds:MatchContrast",
        "order": "stats.contrasts.kinds:OrderContrast",
        "trend": "stats.contrasts.kinds:TrendContrast",
        "interaction": "stats.contrasts.kinds:InteractionContrast",
        "ranking": "stats.contrasts.ranking:RankingContrast",
    },
)
# An alarm is a function. Every study is checked by all of them, in this order.
ALARMS = Family(
    "alarms",
    "collections.abc:Callable",
    {
        "failed_nodes": "stats.alarms.training:failed_nodes",
        "unused_checkpoints": "stats.alarms.training:unused_checkpoints",
        "unsound_precision": "stats.precision:unsound_precision",
        "mixed_precision": "stats.precision:mixed_precision",
        "dead_stages": "stats.alarms.training:dead_stages",
        "idle_settings": "stats.alarms.training:idle_settings",
        "several_differences": "stats.alarms.training:several_differences",
        "unequal_doses": "stats.alarms.training:unequal_doses",
        "unequal_progress": "stats.alarms.erosion:unequal_progress",
        "different_batches": "stats.alarms.training:different_batches",
        "different_placements": "stats.alarms.training:different_placements",
        "different_batch_sizes": "stats.alarms.training:different_batch_sizes",
        "low_doses": "stats.alarms.erosion:low_doses",
        "repeated_data": "stats.alarms.training:repeated_data",
        "lost_rows": "stats.alarms.training:lost_rows",
        "unlike_corpora": "stats.alarms.filters:unlike_corpora",
        "missing_values": "stats.alarms.measurement:missing_values",
        "identical_seeds": "stats.alarms.measurement:identical_seeds",
        "degenerate_replies": "stats.alarms.measurement:degenerate_replies",
        "unmatched": "stats.alarms.erosion:unmatched",
        "saturated": "stats.alarms.measurement:saturated",
        "judges_disagree": "stats.alarms.erosion:judges_disagree",
        "position_bias": "stats.alarms.judges:position_bias",
        "unscored_rewards": "stats.alarms.judges:unscored_rewards",
        "measures_disagree": "stats.alarms.judges:measures_disagree",
        "other_prompts": "stats.alarms.prompts:other_prompts",
        "overlap": "stats.alarms.measurement:overlap",
        "cut_replies": "stats.alarms.measurement:cut_replies",
        "outlying_seeds": "stats.alarms.measurement:outlying_seeds",
        "few_items": "stats.alarms.measurement:few_items",
        "few_seeds": "stats.alarms.measurement:few_seeds",
    },
)
FAMILIES = (STAGES, SOURCES, GENERATORS, TASKS, EVALS, JUDGES, CONTRASTS, ALARMS)
