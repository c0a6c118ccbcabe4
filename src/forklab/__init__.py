"""Controlled experiments on how pretraining shapes post-training.

Each name is imported when it is first used, so that `import forklab` is instant.
"""

import importlib
from typing import TYPE_CHECKING, Any

from forklab.errors import InputError, NodeError

if TYPE_CHECKING:
    from forklab.curate.audit import audit_filter
    from forklab.curate.filter import load_filter
    from forklab.curate.fit import fit_filter
    from forklab.curate.label import label_corpus
    from forklab.report.analysis import analyze, power
    from forklab.report.differences import diff
    from forklab.report.explanation import explain
    from forklab.report.fit_mix import fit_mix
    from forklab.report.notebook import load_results
    from forklab.report.output import rebuild_report
    from forklab.runner.api import plan, run
    from forklab.runner.apply import apply_filter
    from forklab.runner.export import export
    from forklab.stats.results import Results

_HOMES = {
    "Results": "stats.results",
    "analyze": "report.analysis",
    "apply_filter": "runner.apply",
    "audit_filter": "curate.audit",
    "diff": "report.differences",
    "explain": "report.explanation",
    "export": "runner.export",
    "fit_filter": "curate.fit",
    "fit_mix": "report.fit_mix",
    "label_corpus": "curate.label",
    "load_filter": "curate.filter",
    "load_results": "report.notebook",
    "plan": "runner.api",
    "power": "report.analysis",
    "rebuild_report": "report.output",
    "run": "runner.api",
}
__all__ = [
    "InputError",
    "NodeError",
    "Results",
    "analyze",
    "apply_filter",
    "audit_filter",
    "diff",
    "explain",
    "export",
    "fit_filter",
    "fit_mix",
    "label_corpus",
    "load_filter",
    "load_results",
    "plan",
    "power",
    "rebuild_report",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'forklab' has no attribute '{name}'")
    return getattr(importlib.import_module(f"forklab.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    """Lets a notebook complete the names that are not imported yet."""
    return sorted({*globals(), *__all__})
