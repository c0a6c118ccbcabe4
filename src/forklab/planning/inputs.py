"""The files that a study reads, under names that stay the same when the study moves."""

import logging
from collections.abc import Iterator
from pathlib import Path

from forklab.errors import InputError
from forklab.nodes.node import Node
from forklab.nodes.opened_files import MISSING, content_digest
from forklab.planning.plan import Plan
from forklab.planning.resolver import Resolver
from forklab.store.store import Store
from forklab.study.code import Code, Command
from forklab.study.spec import Spec

_DOWNLOAD = "the download "
_MOST_LISTED = 30


def used_inputs(plan: Plan) -> dict[str, str]:
    """The digest of each file that a finished run read. Only the run shows what code opens or writes."""
    resolver, planned = Resolver(plan.study, plan.store, fetch=False), set[str]()
    for node, settings in _nodes_with_code(plan):
        planned.update(node.files)
        resolver.files_of(settings)
    known = resolver.files
    files = known | {
        path: found for path, found in plan.files.items() if path in known or path not in planned
    }
    return _by_name(files, plan)


def _nodes_with_code(plan: Plan) -> Iterator[tuple[Node, Spec]]:
    for node in plan.nodes.values():
        settings = node.spec.settings()
        if settings and any(isinstance(part, Code | Command) for part in settings.nested()):
            yield node, settings


def _by_name(files: dict[str, str], plan: Plan) -> dict[str, str]:
    named = {}
    for path, digest in ((Path(path), digest) for path, digest in files.items()):
        if path.is_relative_to(plan.store.downloads):
            named[_DOWNLOAD + path.name] = digest
        # The names in a folder that code lists can change with every run, so only files count.
        elif digest != MISSING and not path.is_dir():
            named[relative_name(path, plan.study.folder)] = digest
    return dict(sorted(named.items()))


def relative_name(path: Path, folder: Path) -> str:
    return str(path.relative_to(folder) if path.is_relative_to(folder) else path)


def is_beside_study(name: str) -> bool:
    return not (name.startswith(_DOWNLOAD) or Path(name).is_absolute())


def file_faults(inputs: dict[str, str], folder: Path, store: Store) -> list[str]:
    """A clause for each of these files that is missing or differs."""
    found = {name: content_digest(folder / name, store) for name in inputs}
    return [
        f"{name} {'is missing' if found[name] == MISSING else 'differs'}"
        for name, digest in inputs.items()
        if found[name] != digest
    ]


def report_faults(faults: list[str], name: str, refuse: bool, advice: str = "") -> None:
    """Names the faults of the inputs of the output folder `name`, in an error or else in a warning."""
    if not faults:
        return
    lines = [f"  {fault}" for fault in faults[:_MOST_LISTED]]
    if len(faults) > _MOST_LISTED:
        lines.append(f"  and {len(faults) - _MOST_LISTED:,} more")
    message = "\n".join([f"These are not the inputs that {name} was made from:", *lines])
    if refuse:
        raise InputError(
            f"{message}\n{advice}Restore the inputs. To run on other inputs on purpose, copy the folder's "
            "study.yaml to a new file beside them, and run that file."
        )
    logging.getLogger(__name__).warning(
        "%s\nThe study is run all the same, so its results may differ.", message
    )


def check_inputs(plan: Plan) -> None:
    """Compares what an output folder's study is about to read with what it read the first time."""
    origin = plan.study.origin
    if origin is None:
        return
    then, now = origin.inputs, _by_name(plan.files, plan)
    changed = [f"{name} differs" for name in now if then.get(name, now[name]) != now[name]]
    report_faults(changed, origin.name, refuse=True)
    # A file elsewhere may have moved, but a further copy of one in a folder would be read twice.
    known = set(then.values())
    added = (name for name in now if name not in then)
    new = [name for name in added if now[name] not in known or (origin.exact and is_beside_study(name))]
    new += [
        name for section, pins in plan.commits.items() for name in pins if name not in origin.commits[section]
    ]
    # A store that has not run a command yet takes the files that the command wrote last time for inputs.
    of_code = _by_name({p: d for node, _ in _nodes_with_code(plan) for p, d in node.files.items()}, plan)
    refuse = origin.exact and not set(new) <= of_code.keys()
    report_faults([f"{name} is new" for name in new], origin.name, refuse)
