"""The peers of the `everyday` and `sweep` benchmarks. FlashAttention-4 joins in wherever it is installed."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peers import Route, Routes, Saved, compiled
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

WINDOW = 1024
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "SDPA, flash": SDPBackend.FLASH_ATTENTION,
    "SDPA, efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def sdpa(inputs: list[Tensor], **options: Any) -> Routes:
    """Each back end that takes these inputs."""

    def attend(backend: SDPBackend, *given: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*(given or inputs), **options)

    routes: Routes = {}
    for name, backend in BACKENDS.items():
        with contextlib.suppress(RuntimeError):
            attend(backend)
            routes[name] = partial(attend, backend)
    return routes


def operands(saved: Saved) -> list[Tensor]:
    return [saved[f"input{i}"] for i in range(3)]


def flex_window(saved: Saved, **options: Any) -> Routes:
    length = saved["out"].shape[-2]
    blocks = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < WINDOW), None, None, length, length, "cuda")
    return {"FlexAttention": partial(compiled(flex_attention), block_mask=blocks, **options)}


def flash_window(**options: Any) -> Routes:
    try:
        from flash_attn.cute import flash_attn_func
    except ImportError:
        return {}

    def attend(*inputs: Tensor) -> Tensor:
        turned = (x.transpose(1, 2) for x in inputs)
        return flash_attn_func(*turned, causal=True, window_size=(WINDOW - 1, 0), **options)[0].transpose(1, 2)

    return {"FlashAttention-4": attend}


def window(saved: Saved) -> Routes:
    return flash_window() or flex_window(saved, enable_gqa=True)


def softcap(saved: Saved) -> Routes:
    return flash_window(softcap=50.0) or flex_window(saved, score_mod=lambda s, b, h, i, j: 50 * torch.tanh(s / 50))


def sinks(saved: Saved) -> Routes:
    return flash_window(learnable_sink=saved["input3"].detach().bfloat16())


def alibi(saved: Saved) -> Routes:
    slopes = saved["slopes"]
    return flex_window(saved, score_mod=lambda s, b, h, i, j: s + slopes[h] * (j - i))


def chunked_window(saved: Saved) -> Routes:
    chunk, length = 512, saved["out"].shape[-2]
    i = torch.arange(length, device="cuda").view(-1, chunk, 1)
    j = i[:, :1] - WINDOW + torch.arange(chunk + WINDOW, device="cuda")
    bias = torch.where((j >= 0) & (j <= i) & (i - j < WINDOW), 0, -torch.inf)[None]

    def spans(x: Tensor) -> Tensor:
        return F.pad(x.flatten(0, 1), (0, 0, WINDOW, 0)).unfold(1, chunk + WINDOW, chunk).mT.contiguous()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        chunks = q.flatten(0, 1).unflatten(1, (-1, chunk))
        return F.scaled_dot_product_attention(chunks, spans(k), spans(v), bias).reshape(q.shape)

    return {"SDPA on chunks": attend}


def block_chain(saved: Saved) -> Routes:
    rows, columns = saved["rows"], saved["columns"]

    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (x.unflatten(2, (-1, 64)) for x in inputs)
        scores = (q[:, :, rows] @ k[:, :, columns].mT).float() / 8
        tops = scores.new_full(q.shape[:-1], -1e30).index_reduce(2, rows, scores.detach().amax(-1), "amax")
        weights = (scores - tops[:, :, rows, :, None]).exp()
        weights = weights / torch.zeros_like(tops).index_add(2, rows, weights.sum(-1))[:, :, rows, :, None]
        return torch.zeros_like(q).index_add(2, rows, weights.to(v.dtype) @ v[:, :, columns]).flatten(2, 3)

    return {"compiled gather": compiled(attend)}


def padded_batch(saved: Saved) -> Routes:
    return sdpa(operands(saved), attn_mask=torch.where(saved["mask"], 0, -torch.inf).bfloat16())


WORKLOADS: dict[str, Callable[[Saved], Routes]] = {
    "dense_float32": lambda saved: sdpa(operands(saved), is_causal=True),
    "window_float32": chunked_window,
    "window_width256": window,
    "window_width96": window,
    "window_grouped": window,
    "window_softcap": softcap,
    "window_sinks": sinks,
    "window_alibi": alibi,
    "padded_batch": padded_batch,
    "causal_dropout": lambda saved: sdpa(operands(saved), is_causal=True, dropout_p=0.1),
    "decode_32k": lambda saved: sdpa([saved[name] for name in "qkv"], enable_gqa=True),
    "block_chain": block_chain,
}


def sweep_call(name: str) -> Route:
    """Both passes of PyTorch's own choice of back end, on the mix that a benchmark's name describes."""
    _, _, dtype_name, *sizes, pattern, option, _ = name.split("/")
    batch, heads, key_heads, queries, keys, width = (int(size.lstrip("bhkmnd")) for size in sizes)
    dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[dtype_name]
    draw = partial(torch.randn, dtype=dtype, device="cuda")
    q, upstream = draw(batch, heads, queries, width, requires_grad=True), draw(batch, heads, queries, width)
    k, v = (draw(batch, key_heads, keys, width, requires_grad=True) for _ in range(2))
    bias = draw(1, heads, queries, keys) if option == "bias" else None
    if option == "padding":
        limits = torch.arange(batch, 2 * batch, device="cuda").view(-1, 1, 1, 1) * (keys // 2)
        bias = torch.where(torch.arange(keys, device="cuda") * batch < limits, 0, -torch.inf).to(dtype)
    if bias is not None and pattern == "causal":
        bias = bias + torch.full((queries, keys), -torch.inf, dtype=dtype, device="cuda").triu(1)
    attend = partial(
        F.scaled_dot_product_attention,
        attn_mask=bias,
        dropout_p=0.1 if option == "dropout" else 0,
        is_causal=bias is None and pattern == "causal",
        enable_gqa=heads != key_heads,
    )
    return lambda: torch.autograd.grad(attend(q, k, v), (q, k, v), upstream)[0]
