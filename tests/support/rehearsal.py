"""Shrinking any study by `--set`, and the world that it then runs in."""

import hashlib
import json
import math
import os
import re
import sys
from pathlib import Path

from support import hub_layouts
from support.filters import prose_filter

from forklab.study.load import load_study
from forklab.study.spec import parse_count

# A size becomes its power of ten times this, so that arms which differ tenfold still differ.
SCALES = {
    **dict.fromkeys(["steps", "at_step", "warmup_steps", "every", "layers", "heads", "shared"], 1),
    **dict.fromkeys(["batch_size", "max_new_tokens", "limit", "holdout", "problems"], 2),
    **dict.fromkeys(["seq_len", "width", "mlp", "rows"], 16),
    **{"sequences": 64, "vocab_size": 80, "tokens": 200, "batch_tokens": 40},
    **{"tokens_seen": 50_000, "parameters": 2000},
}
RESOURCES = {"gpus": 0, "machines": 1, "cpus": 1, "memory_gb": 1}

# The two settings after the imports are all that differs from `python -m forklab`. The first would ask
# another host for a summary of each data set. The second cuts small samples into parts, as large ones are.
COMMAND = """
import datasets, forklab.cli, forklab.planning.data_graph
datasets.config.USE_PARQUET_EXPORT = False
forklab.planning.data_graph.PART_TOKENS = 800
forklab.cli.main()
"""


def smaller(key, value):
    if key in RESOURCES:
        return RESOURCES[key]
    if key not in SCALES or not value:
        return value
    size = int(parse_count(value) if isinstance(value, str) else value)
    return min(size, SCALES[key] * max(1, round(math.log10(size))))


def shrunk(content, key=""):
    """The same settings, with each size at any depth made smaller."""
    if isinstance(content, list):
        return [shrunk(each, key) for each in content]
    if not isinstance(content, dict):
        return smaller(key, content)
    if key == "data" and all(isinstance(weight, int | float) for weight in content.values()):
        # A few steps would never reach a source that is a hundredth of its mix.
        return {name: min(weight, 4 * min(content.values())) for name, weight in content.items()}
    # The keys of `every` name stages, and those of a sweep end in their setting.
    inner = {name: key if key == "every" else str(name).rpartition(".")[2] for name in content}
    return {name: shrunk(value, inner[name]) for name, value in content.items()}


def changes(old, new, path=()):
    if isinstance(old, dict) and path != (
        "sweep",
    ):  # A level's name may hold a dot, so a sweep is set whole.
        for key in old:
            yield from changes(old[key], new[key], (*path, key))
    elif old != new:
        yield ".".join(path), new


def fewer_levels(factor, levels, contrasts):
    """Those that the contrasts need. If they need none, the last, which the small studies tend to lack."""
    names = list(levels)
    kept = [name for name in names if re.search(rf"[\[,]{factor}={re.escape(str(name))}[,\]]", contrasts)]
    if re.search(rf'"over": (\[[^]]*)?"{factor}"', contrasts):
        kept += [names[0], names[-1]]
    kept = [name for name in names if name in (kept or names[-1:])]
    return {name: levels[name] for name in kept} if isinstance(levels, dict) else kept


def shrinking(name, mirror=None):
    """The settings for `--set`. `mirror` holds the made-up files that stand at the study's URLs."""
    study = load_study(name)
    file, content = study.file, study.document.content
    # A tuned contrast chooses its level on some seeds, and needs two more to compare.
    seeds = max((contrast.tune.seeds + 2 for contrast in file.contrasts.values() if contrast.tune), default=1)
    small = shrunk(content) | {"seeds": list(file.seeds[:seeds])}
    asked = json.dumps(content.get("contrasts", {}))
    for factor, levels in small.get("sweep", {}).items():
        small["sweep"][factor] = fewer_levels(factor.rpartition(".")[2], levels, asked)
    for stage, count in re.findall(r"([\w-]+)@last(\d+)", asked):  # It needs so many measured checkpoints.
        every = max(spec.get("every", {}).get(stage, 1) for spec in small["evals"].values())
        small["stages"][stage]["steps"] = max(small["stages"][stage]["steps"], every * int(count))
    for stage in re.findall(r"([\w-]+)@train/margin", asked):  # Every run's margin must rise above its noise.
        small["stages"][stage] |= {"steps": 8, "batch_size": 8, "lr": 3e-3}
    if any(name.startswith("R_") for name in re.findall(r'"metric": "(\w+)"', asked)):
        # These are ratios to what the pretrained model knows, so they are unknown unless it knows something.
        for spec in (spec for spec in small["evals"].values() if spec["kind"] == "fates"):
            spec["sequences"] = 1024
            small["stages"][spec["reference"]] |= {"steps": 600, "batch_size": 32}
    settings = dict(changes(content, small))
    for eval_name, spec in file.evals.items():  # Their defaults are large too.
        for key in {"max_new_tokens", "max_gen_toks"} & type(spec).model_fields.keys():
            settings[f"evals.{eval_name}.{key}"] = 4
    for source_name, source in file.data.items():
        if source.filter and source.filter.path:
            settings[f"data.{source_name}.filter"] = str(prose_filter()[0])
        if mirror and getattr(source, "sha256", ()):
            files = (mirror / url.rpartition("/")[2] for url in source.url)
            settings[f"data.{source_name}.sha256"] = [
                hashlib.sha256(f.read_bytes()).hexdigest() for f in files
            ]
    return settings


def write_hub(folder, names):
    """Every data set, and each revision that these studies name of their models."""
    repositories = {
        f"datasets/{name}": {"main": hub_layouts.write_data_set(folder / "datasets" / name, *layout)}
        for name, layout in hub_layouts.data_sets().items()
    }
    bases = (arm.recipe.base for name in names for arm in load_study(name).arms)
    for model, revision in {(base.model, base.revision or "main") for base in bases if base.model}:
        written = hub_layouts.MODELS[model](folder / model / revision, revision)
        repositories.setdefault(model, {})[revision] = written
    return repositories


def write_mirror(folder):
    for name, (make_row, count) in hub_layouts.URL_FILES.items():
        hub_layouts.write_rows(folder / name, make_row, count)
    return folder


def environment(folder, hub_url, mirror):
    """That of a login node whose caches are empty. Slurm hands it on to the jobs."""
    paths = [Path(__file__).with_name("site"), *(Path(path).absolute() for path in sys.path)]
    kept = {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "FORKLAB_")) or "proxy" in name.lower())
    }
    return kept | {
        "HF_ENDPOINT": hub_url,
        "HF_HOME": str(folder / "hf"),
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "NLTK_DATA": str(hub_layouts.write_sentence_splitter(folder / "nltk")),
        "FORKLAB_MIRROR": str(mirror),
        "FORKLAB_DEVICE": "cpu",
        "REHEARSAL_LOG": str(folder / "network.log"),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }


def command(name, folder, settings):
    words = ["run", name, "--executor", "slurm", "--store", folder / "store", "--out", folder / "out"]
    # A job has a rank for each of its GPUs. Here two ranks on the CPU stand for several.
    words += ["--ranks", min(2, load_study(name).file.resources.gpus or 1)]
    sets = [word for key, value in settings.items() for word in ("--set", f"{key}={json.dumps(value)}")]
    return [sys.executable, "-c", COMMAND, *map(str, words), *sets]
