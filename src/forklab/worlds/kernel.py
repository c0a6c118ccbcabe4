"""The directions of belief that the reward ignores, and what a model's states are probed for.

The kernel holds the changes of belief that leave the class marginal alone. Its invisible part leaves the
next token's distribution alone too, and its visible part is the orthogonal rest.
"""

from dataclasses import dataclass

import numpy as np

from forklab.worlds.world import RANK_TOLERANCE, World, product

PARTS = ("vis", "inv")


@dataclass(frozen=True, eq=False)
class Kernel:
    """Orthonormal bases, one direction per column. `basis @ basis.T` is the projector."""

    visible: np.ndarray
    invisible: np.ndarray

    def dimensions(self) -> dict[str, int]:
        visible, invisible = self.visible.shape[1], self.invisible.shape[1]
        return {"dim": visible + invisible, "dim_visible": visible, "dim_invisible": invisible}


def kernel(world: World) -> Kernel:
    invisible = _complement(world.membership, world.emissions)
    return Kernel(_complement(world.membership, invisible), invisible)


def nuisance_factor(world: World) -> World | None:
    """The second factor, as a world with one class, if this world is laid out as `product` makes one."""
    states, classes = world.membership.shape
    size = states // classes
    if size < 2 or not np.array_equal(world.classes, np.arange(states) // size):
        return None
    for tokens in (count for count in range(2, world.tokens + 1) if world.tokens % count == 0):
        split = world.transitions.reshape(-1, tokens, classes, size, classes, size)
        task, nuisance = split[:, :, :, 0].sum((1, 4)), split[:, :, 0].sum((0, 3))
        if np.allclose(product(task, nuisance), world.transitions, rtol=0, atol=RANK_TOLERANCE):
            return World(nuisance, np.zeros(size, dtype=np.int64))
    return None


def coordinates(world: World, beliefs: np.ndarray) -> dict[str, np.ndarray]:
    """The probe targets of each row of beliefs: `class`, and those of `vis` and `inv` that vary.

    In a product world they are coordinates of the nuisance's own belief, which is independent of the class.
    Elsewhere they are the belief's coordinates in the kernel, less what the class marginal predicts
    linearly, so that a model which kept only the class does not seem to have kept them.
    """
    marginal, nuisance = beliefs @ world.membership, nuisance_factor(world)
    if nuisance:
        residual = beliefs.reshape(len(beliefs), -1, len(nuisance.classes)).sum(1)
    else:
        residual = beliefs - marginal @ np.linalg.lstsq(marginal, beliefs)[0]
    bases = kernel(nuisance or world)
    parts = {"class": marginal, "vis": residual @ bases.visible, "inv": residual @ bases.invisible}
    return {name: part for name, part in parts.items() if part.var(0).sum() > RANK_TOLERANCE}


def twins(world: World, tokens_BL: np.ndarray, at: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each sequence, another with the same class marginal `at` so many tokens, and its own nuisance.

    That is exact in a product world. Elsewhere it is the nearest of eight times as many fresh sequences.
    """
    if nuisance := nuisance_factor(world):
        return tokens_BL - tokens_BL % nuisance.tokens + nuisance.sample(rng, *tokens_BL.shape)[0]
    from scipy.spatial import KDTree

    candidates = np.concatenate([world.sample(rng, *tokens_BL.shape)[0] for _ in range(8)])
    marginals = (world.filter(tokens)[:, at] @ world.membership for tokens in (tokens_BL, candidates))
    own, others = (rows.reshape(len(rows), -1) for rows in marginals)
    return candidates[KDTree(others).query(own, p=1)[1]]


def anchored_optimum(reference: np.ndarray, rewards: np.ndarray, beta: float) -> np.ndarray:
    """The log-probabilities that maximise the expected reward minus beta times the KL to the reference."""
    tilted = reference + rewards / beta
    return tilted - np.logaddexp.reduce(tilted, axis=-1, keepdims=True)


def _complement(*columns: np.ndarray) -> np.ndarray:
    left, values, _ = np.linalg.svd(np.hstack(columns))
    return left[:, int((values > RANK_TOLERANCE).sum()) :]
