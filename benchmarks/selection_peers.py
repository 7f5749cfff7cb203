"""The peers of the `selections` benchmarks. Each builds its structure inside the timed call wherever Lacuna does."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from peers import Route, Routes, compiled
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention


def both_passes(attend: Route, shape: tuple[int, ...], key_shape: tuple[int, ...] | None = None) -> Route:
    draw = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    inputs = [draw(each or shape, requires_grad=True) for each in (shape, key_shape, key_shape)]
    upstream = draw(shape)
    return lambda: torch.autograd.grad(attend(*inputs), inputs, upstream)[0]


def documents(length: int) -> Routes:
    from torch.nn.attention.varlen import varlen_attn

    starts = itertools.accumulate((64 + i * 797 % 1985 for i in itertools.count(1)), initial=0)
    ends = [*itertools.takewhile(lambda start: start < length, starts), length]
    offsets = torch.tensor(ends, dtype=torch.int32, device="cuda")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return varlen_attn(q, k, v, offsets, offsets, 2048, 2048, window_size=(-1, 0))

    return {"varlen_attn": both_passes(attend, (length, 16, 64))}


def blocks() -> Routes:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        layout = (torch.rand(2, 16, 64, 64, device="cuda") < 1 / 8).int()
        order, counts = layout.argsort(dim=-1, descending=True, stable=True).int(), layout.sum(-1).int()
        all_full = BlockMask.from_kv_blocks(torch.zeros_like(counts), order, counts, order)
        return flex_attention(q, k, v, block_mask=all_full)

    return {"FlexAttention": both_passes(compiled(attend), (2, 16, 8192, 128))}


def single_keys(length: int) -> Routes:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        index = torch.randint(length, (length, 64), device="cuda")
        weights = ((q[..., None, :] * k[:, :, index]).sum(-1) / 8).softmax(-1)
        return (weights[..., None] * v[:, :, index]).sum(-2)

    return {"compiled gather": both_passes(compiled(attend), (1, 8, length, 64))}


def nsa(length: int) -> Routes:
    try:
        from fla.ops.nsa.parallel import ParallelNSAFunction
    except ImportError:
        return {}
    own, block = torch.arange(length, device="cuda").view(-1, 1, 1) // 64, torch.arange(length // 64, device="cuda")
    scores = torch.rand(length, 4, len(block), device="cuda") + ((block == 0) | (block >= own - 1))
    best = scores.masked_fill(block > own, -1).topk(16)
    chosen = best.indices.masked_fill(best.values < 0, length).sort().values
    chosen = chosen.masked_fill(chosen == length, -1).int()[None]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ParallelNSAFunction.apply(q, k, v, chosen, 16, 64, 128**-0.5, None)

    return {"flash-linear-attention": both_passes(attend, (1, length, 64, 128), (1, length, 4, 128))}


def top_8() -> Routes:
    x = torch.randn(131072, 512, device="cuda")
    return {"eager": lambda: x.topk(8).values}


WORKLOADS: dict[str, Callable[[], Routes]] = {
    "selections/documents/16384": partial(documents, 16384),
    "selections/blocks": blocks,
    "selections/nsa/8192": partial(nsa, 8192),
    "selections/nsa/32768": partial(nsa, 32768),
    "selections/topk_8_of_512": top_8,
    "selections/top64/8192": partial(single_keys, 8192),
}
