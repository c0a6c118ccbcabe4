"""Stand-ins for torch's variable-length attention, with the signature of each supported release."""

from contextlib import contextmanager
from itertools import pairwise

import torch

from forklab.model.fast_paths import ragged_kernel_fault


@contextmanager
def flash_on_the_cpu():
    """Gives torch's own `varlen_attn` a kernel. As on a GPU, it leaves rows outside a sequence unwritten."""

    def probabilities(query, key, start, end, scale, left):
        keys = key[start:end].float().repeat_interleave(query.shape[1] // key.shape[1], 1)
        seen = torch.ones(end - start, end - start, dtype=torch.bool).tril()
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys) * scale
        return scores.masked_fill(~(seen if left < 0 else seen.triu(-left)), -torch.inf).softmax(-1), keys

    def sequences(ends, longest):
        assert ends.dtype == torch.int32 and 0 <= ends.diff().min() <= ends.diff().max() <= longest
        return [(start, end) for start, end in pairwise(ends.tolist()) if end > start]

    @torch.autocast("cpu", enabled=False)
    def forward(query, key, value, ends, _, longest, *__, scale, window_size_left, **___):
        output = torch.full_like(query, torch.nan)
        for start, end in sequences(ends, longest):
            probs, _ = probabilities(query, key, start, end, scale, window_size_left)
            values = value[start:end].float().repeat_interleave(query.shape[1] // key.shape[1], 1)
            output[start:end] = torch.einsum("hqk,khd->qhd", probs, values)
        return output, torch.zeros(query.shape[1], len(query)), *(torch.empty(0) for _ in range(3))

    def backward(grad, query, key, value, _out, _lse, ends, _, longest, *__, scale, window_size_left, **___):
        dq, dk, dv = (torch.full_like(part, torch.nan) for part in (query, key, value))
        repeats = query.shape[1] // key.shape[1]
        for start, end in sequences(ends, longest):
            probs, keys = probabilities(query, key, start, end, scale, window_size_left)
            own, values = grad[start:end].float(), value[start:end].float().repeat_interleave(repeats, 1)
            d_probs = torch.einsum("qhd,khd->hqk", own, values)
            d_scores = scale * probs * (d_probs - (probs * d_probs).sum(-1, keepdim=True))
            dq[start:end] = torch.einsum("hqk,khd->qhd", d_scores, keys)
            for whole, weights, part in ((dk, d_scores, query[start:end].float()), (dv, probs, own)):
                whole[start:end] = (
                    torch.einsum("hqk,qhd->khd", weights, part).unflatten(1, (-1, repeats)).sum(2)
                )
        return dq, dk, dv

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        ragged_kernel_fault.cache_clear()
        try:
            yield
        finally:
            ragged_kernel_fault.cache_clear()


def torch_2_11(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, return_aux=None, scale=None, window_size=(-1, -1)
):
    assert cu_seq_q.dtype == torch.int32 and torch.equal(cu_seq_q, cu_seq_k)
    assert max_q == max_k == cu_seq_q.diff().max() and cu_seq_q[-1] == len(query)
    assert {query.dtype, key.dtype, value.dtype} == {torch.bfloat16}
    assert query.shape[-1] == value.shape[-1], "the kernel has one head size"
    (left, right), outputs = window_size, []
    for start, end in pairwise(cu_seq_q.tolist()):
        seen = torch.ones(end - start, end - start, dtype=torch.bool).tril(right)
        output = torch.nn.functional.scaled_dot_product_attention(
            *(part[start:end].transpose(0, 1) for part in (query, key, value)),
            attn_mask=seen if left < 0 else seen.triu(-left),
            scale=scale,
            enable_gqa=True,
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def torch_2_12(
    query,
    key,
    value,
    cu_seq_q,
    cu_seq_k,
    max_q,
    max_k,
    *,
    return_aux=None,
    scale=None,
    window_size=(-1, -1),
    enable_gqa=False,
    seqused_k=None,
    block_table=None,
    num_splits=None,
):
    """That of 2.13 is the same."""
    if query.shape[1] != key.shape[1] and not enable_gqa:
        raise ValueError("Fewer key heads need enable_gqa.")
    return torch_2_11(
        query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale=scale, window_size=window_size
    )
