"""Kernels from outside PyTorch for the fixed patterns: FlashAttention-4, and those of cuDNN's Python front end.

Wherever they are installed they take the place of PyTorch's own routes, which are slower on these patterns.
"""

import importlib
from typing import Any

import torch
from peers import Route, Routes, Saved
from torch import Tensor


def with_heads_last(attend: Route) -> Route:
    return lambda *inputs: attend(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def flash_options(kind: str, mask: Tensor) -> dict[str, Any]:
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    if not kind.startswith("blocks"):
        return {"causal": True, "window_size": (None, None) if kind == "causal" else (int(mask[-1].sum()) - 1, 0)}
    size = int(kind.removeprefix("blocks"))

    def all_full(layout: Tensor) -> Any:
        counts = layout.sum(1).int()[None, None].contiguous()
        columns = (~layout).int().argsort(dim=1, stable=True).int()[None, None].contiguous()
        return BlockSparseTensorsTorch(
            torch.zeros_like(counts), torch.zeros_like(columns), counts, columns, block_size=(size, size)
        )

    layout = mask[::size, ::size]
    return {"block_sparse_tensors": all_full(layout), "block_sparse_tensors_bwd": all_full(layout.T)}


def flash_attention(kind: str, saved: Saved) -> Route:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    if kind != "documents":
        options = flash_options(kind, saved["mask"])
        return with_heads_last(lambda q, k, v: flash_attn_func(q, k, v, **options)[0])
    lengths = saved["mask"].byte().argmax(1).unique(return_counts=True)[1].repeat(len(saved["out"]))
    starts, longest = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    packed = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return with_heads_last(
        lambda *qkv: flash_attn_varlen_func(*(x.flatten(0, 1) for x in qkv), causal=True, **packed)[0].view_as(qkv[0])
    )


def cudnn_intervals(_: str, saved: Saved) -> Route:
    """Its mask is the places in each row where visibility changes, starting from visible."""
    from cudnn.flex_attention import create_mask_plan, flex_attn_func

    mask = saved["mask"]
    length, edge = len(mask), torch.ones_like(mask[:, :1])
    padded = torch.cat([edge, mask, ~edge], 1)
    changes = padded[:, 1:] != padded[:, :-1]
    places = torch.where(changes, torch.arange(length + 1, dtype=torch.int32, device="cuda"), length + 1)
    places = places.topk(int(changes.sum(1).max()), largest=False).values
    ends = places.masked_fill(places > length, 0).cummax(1).values.T.repeat(1, len(saved["out"]))[None].contiguous()
    plan = create_mask_plan(ends, *(saved[f"input{i}"].transpose(1, 2) for i in range(3)), build_backward=True)
    return with_heads_last(lambda q, k, v: flex_attn_func(q, k, v, mask_plan=plan))


def routes(kind: str, saved: Saved) -> Routes:
    """Those that are installed. The saved tensors are laid out in their order, which is not timed."""
    found = {}
    for name, (module, make) in RIVALS.items():
        try:
            importlib.import_module(module)
        except ImportError:
            continue
        for key in ("input0", "input1", "input2", "upstream"):
            saved[key].data = saved[key].data.transpose(1, 2).contiguous().transpose(1, 2)
        found[name] = make(kind, saved)
    return found


RIVALS = {
    "FlashAttention-4": ("flash_attn.cute", flash_attention),
    "cuDNN flex": ("cudnn.flex_attention", cudnn_intervals),
}
WORKLOADS = ("causal", "window", "documents", "blocks128", "blocks64/d128")
