"""A checkpoint that lies outside the store, and how the nodes that read it get a model's folder."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from forklab.errors import InputError, NodeError
from forklab.model.pickled import refuse_pickled
from forklab.nodes.node import NodeSpec, Outside, Workspace
from forklab.store.atomic import read_json, write_json
from forklab.text.model_files import ADAPTER_CONFIG, with_bases
from forklab.text.tokenizer import load_renderer

_MODEL_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
# Repositories keep exports in folders, and some have a second copy of the weights for another library.
_OTHER_COPIES = ["*/*.safetensors", "*/*.json", "consolidated*"]
_LINKED = (
    "*.safetensors",
    "*.safetensors.index.json",
    "*.py",
    "config.json",
    "generation_config.json",
    "*processor_config.json",
)


@dataclass(frozen=True)
class SavedSpec(NodeSpec):
    """The node stores no files. Its key stands for the checkpoint's contents."""

    kind, prepares, on_demand = "checkpoint", True, True

    outside: Outside | None = None  # None for a checkpoint that its run has not saved yet.

    def compute(self, space: Workspace) -> dict[str, str]:
        assert self.outside  # A plan leaves out all that needs a checkpoint which is not there.
        check_unchanged(self.outside)
        parts = with_bases(self.outside.location, self.outside.revision)
        refuse_pickled(*parts[-1])
        for files in parts:
            model_folder(*files)
        return {}


def model_folder(model: str, revision: str | None) -> Path:
    """A local folder as it is, or a model of the Hub in this machine's Hugging Face cache."""
    if Path(model).is_absolute():
        return Path(model)
    from huggingface_hub import HfApi

    try:
        return Path(
            HfApi(endpoint=os.environ.get("HF_ENDPOINT")).snapshot_download(
                model, revision=revision, allow_patterns=_MODEL_FILES, ignore_patterns=_OTHER_COPIES
            )
        )
    except Exception as error:  # Releases of huggingface_hub raise the errors of different HTTP libraries.
        raise InputError(
            f"Cannot download the model '{model}': {error}\nCheck the network and the room in "
            "HF_HOME, or name a local copy. A gated model needs `hf auth login`."
        ) from None


def stamp(path: Path) -> list[int]:
    """Every write moves a file's change time, which no program can set back."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def check_unchanged(outside: Outside) -> None:
    for name, planned in outside.stamps.items():
        if not Path(name).is_file() or stamp(Path(name)) != planned:
            raise NodeError(
                f"{name} has changed or gone since the study was planned, so a result would not match its "
                "key. Run the study again."
            )


@contextmanager
def outside_inputs(space: Workspace) -> Iterator[None]:
    """While the node runs, each of its inputs that lies outside the store is a folder of links.

    An adapter is merged into a temporary copy only if the node reads the files of the weights itself.
    """
    try:
        for key, outside in space.node.outside.items() if space.ranks.is_main else ():
            check_unchanged(outside)
            _link(outside, space.path(key), space.store.path(outside.tokenizer))
            if space.node.spec.reads_weight_files() and (space.path(key) / ADAPTER_CONFIG).exists():
                _merge(space.path(key), outside.trusted)
        if space.node.outside:
            space.ranks.barrier()
        yield
        if space.node.outside:
            space.ranks.barrier()
    except Exception:
        for outside in space.node.outside.values():  # A change would be the cause of the error.
            check_unchanged(outside)
        raise
    finally:
        for key in space.node.outside if space.ranks.is_main else ():
            shutil.rmtree(space.path(key), ignore_errors=True)


def _link(outside: Outside, view: Path, tokenizer: Path) -> None:
    own, *bases = with_bases(outside.location, outside.revision)
    source = model_folder(*own)
    shutil.rmtree(view, ignore_errors=True)
    shutil.copytree(
        tokenizer, view, ignore=shutil.ignore_patterns("node.json"), copy_function=shutil.copyfile
    )
    for file in {file for pattern in _LINKED for file in source.glob(pattern)}:
        (view / file.name).unlink(missing_ok=True)
        (view / file.name).symlink_to(file)
    if bases:
        base = {"base_model_name_or_path": bases[0].location, "revision": bases[0].revision}
        write_json(view / ADAPTER_CONFIG, read_json(source / ADAPTER_CONFIG) | base)


def _merge(view: Path, trusted: bool) -> None:
    from forklab.model.load import load_model, save_model

    model, renderer = load_model(view, None, trusted), load_renderer(view, None, trusted)
    shutil.rmtree(view)
    save_model(model, renderer, view)
