"""Which quantised checkpoints transformers can turn back into plain weights. Nothing here imports torch."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from forklab.errors import InputError

# The package that each method needs besides transformers.
_DEQUANTISED = {
    "fp8": None,
    "mxfp8": None,
    "mxfp4": None,
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed_tensors",
}


def quantisation_method(config: Mapping[str, Any]) -> str | None:
    parts = (config, config.get("text_config") or {})
    settings = next(filter(None, (part.get("quantization_config") for part in parts)), None)
    if not settings:
        return None
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return "bitsandbytes" if is_bitsandbytes else settings.get("quant_method", "an unnamed method")


def check_dequantisable(name: str, config: Mapping[str, Any]) -> None:
    """A model that is trained or stored needs plain weights."""
    if not (method := quantisation_method(config)):
        return
    if method not in _DEQUANTISED:
        raise InputError(
            f"the model '{name}' is quantised with {method} (`quantization_config` in its config.json), "
            "which transformers cannot turn back into weights that train. Name its unquantised version."
        )
    if (package := _DEQUANTISED[method]) and not find_spec(package):
        raise InputError(
            f"the model '{name}' is quantised with {method} (`quantization_config` in its config.json). "
            f"Name its unquantised version, or let forklab dequantise it: pip install {method}"
        )
