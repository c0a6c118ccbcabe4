"""Random streams named by what they are for, so that no draw depends on an earlier one."""

import hashlib
import json

import numpy as np


def derive_seed(*rng_key: str | int) -> int:
    """A 63-bit seed that is the same in every process and release."""
    digest = hashlib.sha256(json.dumps(rng_key).encode()).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def stream(*rng_key: str | int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*rng_key))
