"""Checkpoints that have only pickled weights: recognises them, and converts them when run as a program."""

import argparse
import shlex
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from forklab.errors import InputError
from forklab.store.atomic import read_json
from forklab.text.model_files import WHOLE_WEIGHTS, ModelFiles

_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")


def refuse_pickled(model: str | Path, revision: str | None) -> None:
    """Raises an error with the command that converts the model, if it is known to need that."""
    local = Path(model).is_dir()
    names = {file.name for file in Path(model).iterdir()} if local else _hub_files(str(model), revision)
    if names.intersection(WHOLE_WEIGHTS) or not names.intersection(_PICKLED):
        return
    folder = Path(model if local else f"{Path(model).name}-safetensors").absolute()
    source = [] if local else ["--download", str(model), *(["--revision", revision] if revision else [])]
    command = shlex.join([sys.executable, "-m", "forklab.model.pickled", str(folder), *source])
    then = "adds safetensors weights to the folder" if local else "converts it. Then name that folder instead"
    raise InputError(
        f"'{model}' has only pickled weights (pytorch_model.bin), which forklab does not load, because a "
        f"pickle can run code. If you trust its source, this command {then}:\n  {command}"
    )


def _hub_files(name: str, revision: str | None) -> set[str]:
    import huggingface_hub as hub

    with suppress(Exception):  # Releases of huggingface_hub raise the errors of different HTTP libraries.
        return {file.rfilename for file in hub.model_info(name, revision=revision, timeout=5).siblings or ()}
    with suppress(ValueError):  # The name is no Hub id.
        cached = {
            file: hub.try_to_load_from_cache(name, file, revision=revision)
            for file in _PICKLED + WHOLE_WEIGHTS
        }
        return {file for file, path in cached.items() if isinstance(path, str)}
    return set()


def convert(folder: Path) -> None:
    """Adds safetensors weights to a model's folder, and changes none of its files."""
    import transformers

    from forklab.model.tensors import check_unused, name_some

    config = read_json(folder / "config.json") or {}
    classifies = "SequenceClassification" in str(config.get("architectures"))
    auto = (
        transformers.AutoModelForSequenceClassification if classifies else transformers.AutoModelForCausalLM
    )
    model, report = auto.from_pretrained(
        folder, use_safetensors=False, weights_only=True, dtype="auto", output_loading_info=True
    )
    # Saving would turn a tensor that was left random into one that looks trained.
    if missing := report["missing_keys"]:
        raise InputError(f"its weights lack {name_some(missing)}.")
    check_unused(model, ModelFiles(str(folder), None), report["unexpected_keys"])
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        model.save_pretrained(scratch)
        for file in sorted(Path(scratch).glob("model*.safetensors*")):  # An index sorts after its shards.
            file.replace(folder / file.name)


def main() -> None:
    parser = argparse.ArgumentParser("python -m forklab.model.pickled", description=convert.__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--download", metavar="HUB_ID", help="Fill the folder with this model first.")
    parser.add_argument("--revision")
    given = parser.parse_args()
    try:
        if given.download:
            from huggingface_hub import snapshot_download

            wanted = ["pytorch_model*.bin", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
            snapshot_download(
                given.download, revision=given.revision, local_dir=given.folder, allow_patterns=wanted
            )
        convert(given.folder.absolute())
    except Exception as error:  # torch, transformers and the Hub's client each raise their own errors.
        sys.exit(f"Cannot convert {given.folder}: {error}")
    print(f"Wrote safetensors weights to {given.folder}")


if __name__ == "__main__":
    main()
