"""Which steps the host would hold up, and the fixed shape that such a step is filled to for a graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from forklab.model.compiled import CompiledRows
from forklab.model.filler import RaggedShape, coarse_size, filled_row, filled_scores, padded_rows
from forklab.model.packing import Batch, packed_on_host, packed_size
from forklab.model.scorer import Scorer
from forklab.study.training import LoopSettings
from forklab.text.examples import Group

GRAPHS = "training steps as graphs"
# Checking a graph takes another copy of the weights and moments, and larger models seldom wait for it.
SMALL_MODEL = 500_000_000
# The host takes about 3 ms to launch the kernels of a block, in which an H100 does about this much.
_FLOPS_PER_BLOCK = {"bf16": 4e11, "fp32": 1e11}
# So many examples of one length are taken to mean that every step has their shape.
_UNIFORM = 8


def why_not_graphs(policy: Scorer, stage: LoopSettings, ranks: int, compiled: bool) -> str | None:
    if ranks > 1:
        return "the stage has several ranks"
    if stage.optim == "muon":
        return "torch's Muon reads its rate on the host"
    if policy.model.num_parameters() > SMALL_MODEL:
        return "the model is large enough to keep the device busy"
    if not policy.fast.head:
        return policy.fast.reason
    if policy.rope_switches:
        return "the model's rotary embeddings depend on the length of a sequence"
    if compiled and not (policy.fixed_row and policy.fixed_row.attention):
        return "its blocks are compiled without their attention"
    return None


@dataclass(frozen=True)
class Filling:
    """Makes batches of a few fixed shapes on the host. It does not use torch."""

    policy: Scorer
    most_tokens: int  # With more, filler included, the device is the limit.

    @staticmethod
    def of(policy: Scorer) -> "Filling":
        flops = len(policy.blocks) * _FLOPS_PER_BLOCK[policy.compute.precision]
        return Filling(policy, int(flops / (6 * policy.model.num_parameters())))

    def small_batch(self, groups: Sequence[Group], limit: int, exact: bool, by_example: bool) -> Batch | None:
        """None unless the groups are one pass of at most `limit` tokens that would wait for the host."""
        row, size = self.policy.fixed_row, sum(map(packed_size, groups))
        if not 0 < size <= min(self.most_tokens, row.length if row else limit):
            return None
        batch = self.batch(groups, exact, by_example)
        return batch if batch.inputs["input_ids"].size <= min(self.most_tokens, limit) else None

    def batch(self, groups: Sequence[Group], exact: bool = False, by_example: bool = False) -> Batch:
        """With `exact`, every step has the same number of examples and scored positions."""
        policy, examples = self.policy, [example for group in groups for example in group]
        sizes = {(len(example.inputs), len(example.labels)) for example in examples}
        longest = max(sizes)[0]
        policy.check_length(longest)
        uniform = len(sizes) == 1 and (exact or len(examples) >= _UNIFORM)
        if policy.fixed_row and policy.fixed_row.attention:
            batch = filled_row(packed_on_host(groups), policy.fixed_row.attention, CompiledRows)
        elif policy.ragged and not (uniform and len(groups) == len(examples)):
            batch = packed_on_host(groups)
            batch = filled_row(batch, RaggedShape(coarse_size(batch.inputs["input_ids"].size)))
        elif uniform:
            batch = padded_rows(examples, len(examples), longest, policy.fast.packing)
        else:
            length = min(coarse_size(longest), policy.context or coarse_size(longest))
            batch = padded_rows(examples, coarse_size(len(examples), 1), length, policy.fast.packing)
        return filled_scores(batch, groups, exact or uniform, by_example)
