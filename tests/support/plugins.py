"""Makes a package look installed, without pip."""

import os
import sys

from forklab import kinds


def install(monkeypatch, folder, name, version, entry_points, code=None):
    """`entry_points` maps a group to its entries. Worker processes find the package too."""
    record = folder / f"{name.replace('-', '_')}-0.dist-info"
    record.mkdir(parents=True, exist_ok=True)
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = [
        line
        for group, entries in entry_points.items()
        for line in (f"[{group}]", *(f"{kind} = {target}" for kind, target in entries.items()))
    ]
    (record / "entry_points.txt").write_text("\n".join(lines))
    for path in filter(None, [folder, code]):
        monkeypatch.syspath_prepend(path)
        monkeypatch.setenv(
            "PYTHONPATH", str(path), prepend=os.pathsep if "PYTHONPATH" in os.environ else None
        )
    forget_plugins()


def forget_plugins():
    for cached in (kinds._entry_points, kinds.Family.load, kinds.Family.load_or_base):
        cached.cache_clear()
    sys.modules.pop("broken", None)
