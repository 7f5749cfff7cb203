"""The fastest PyTorch routes that we know for each workload.

Each function takes the tensors that Lacuna's benchmark saved, and returns its routes by name. A route takes the
inputs that get a gradient.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Route = Callable[..., Tensor]
Routes = dict[str, Route]
Saved = dict[str, Tensor]

TUNED = "max-autotune-no-cudagraphs"


def compiled(function: Route, **options: Any) -> Route:
    route: Route = torch.compile(function, dynamic=False, **options)
    return route


def causal(saved: Saved) -> Routes:
    if not saved["out"].is_cuda:
        return {"SDPA": partial(F.scaled_dot_product_attention, is_causal=True)}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return {"cuDNN": attend}


@contextlib.contextmanager
def flex_tiles(block: int) -> Iterator[None]:
    """FlexAttention's own tile sizes do not divide small blocks, so its tuner is offered some that do."""
    if block == 128:
        yield
        return
    from torch._inductor.choices import InductorChoices
    from torch._inductor.template_heuristics.triton import FlexBwDConfig, FlexConfig

    shapes = [(stages, warps) for stages in (2, 3) for warps in {64: (4,), 32: (2, 4), 16: (1, 2)}[block]]
    forward = [FlexConfig(block, block, *shape) for shape in shapes]
    backward = [FlexBwDConfig(block, block, block, block, *shape) for shape in shapes]
    with (
        mock.patch.object(InductorChoices, "get_flex_attention_fwd_configs", return_value=forward),
        mock.patch.object(InductorChoices, "get_flex_attention_bwd_configs", return_value=backward),
    ):
        yield


def flex(saved: Saved, allows: Route, block: int = 128) -> Routes:
    length = len(saved["mask"])
    blocks = create_block_mask(allows, None, None, length, length, device="cuda", BLOCK_SIZE=block)
    attend = partial(compiled(flex_attention, mode=TUNED), block_mask=blocks)
    with flex_tiles(block):
        attend(*(saved[f"input{i}"] for i in range(3))).backward(saved["upstream"])
    return {"FlexAttention": attend}


def flex_window(saved: Saved) -> Routes:
    window = int(saved["mask"][-1].sum())
    return flex(saved, lambda b, h, i, j: (i >= j) & (i - j < window))


def flex_documents(saved: Saved) -> Routes:
    document = saved["mask"].byte().argmax(1)
    return flex(saved, lambda b, h, i, j: (i >= j) & (document[i] == document[j]))


def flex_blocks(block: int, saved: Saved) -> Routes:
    layout = saved["mask"][::block, ::block].contiguous()
    return flex(saved, lambda b, h, i, j: layout[i // block, j // block], block)


def chunked_window(saved: Saved) -> Routes:
    """Cuts the queries into chunks, and gives each the keys of its own chunk and of the window before it."""
    length, width = saved["out"].shape[-2:]
    window = int(saved["mask"][-1].sum())

    def route(chunk: int) -> Route:
        count, span = length // chunk, chunk + window
        queries = torch.arange(length).view(count, chunk, 1)
        keys = torch.arange(-window, length).unfold(0, span, chunk).view(count, 1, span)
        bias = torch.where((keys <= queries) & (queries - keys < window) & (keys >= 0), 0.0, -torch.inf)[None]

        def spans(x: Tensor) -> Tensor:
            parts = F.pad(x, (0, 0, window, 0)).view(-1, count + window // chunk, chunk, width)
            return torch.cat([parts[:, i : i + count] for i in range(span // chunk)], 2)

        return lambda q, k, v: F.scaled_dot_product_attention(
            q.view(-1, count, chunk, width), spans(k), spans(v), bias
        ).reshape(q.shape)

    return {f"SDPA on chunks of {chunk}": route(chunk) for chunk in (64, 128, 256)}


def gathered_blocks(block: int, saved: Saved) -> Routes:
    """Rows of blocks with equally many keys go through one batched product, so nothing is padded."""
    layout = saved["mask"][::block, ::block]
    lengths = layout.sum(1)
    groups = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
    order, keys = torch.cat(groups), [layout[rows].nonzero()[:, 1] for rows in groups]
    listed, restored = torch.cat(keys), order.argsort()

    def by_products(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ((q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)).softmax(-1) @ v

    def attend(kernel: Route, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads, width = q.shape[1], q.shape[-1]

        def pieces(x: Tensor, index: Tensor, lists: list[Tensor]) -> list[Tensor]:
            parts = x.view(heads, -1, block, width).index_select(1, index).split([len(each) for each in lists], 1)
            return [part.reshape(heads, len(rows), -1, width) for part, rows in zip(parts, groups, strict=True)]

        outs = list(map(kernel, pieces(q, order, groups), pieces(k, listed, keys), pieces(v, listed, keys)))
        return torch.cat(outs, 1).index_select(1, restored).view(q.shape)

    return {
        "gather, bmm": partial(attend, by_products),
        "gather, SDPA": partial(attend, F.scaled_dot_product_attention),
    }


def edge_list(saved: Saved) -> Routes:
    def attend(q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        scores = (q[rows] * k[columns]).sum(-1).float() * q.shape[-1] ** -0.5
        zeros = scores.new_zeros(q.shape[:2])
        tops = zeros.scatter_reduce(0, rows[:, None].expand_as(scores), scores.detach(), "amax", include_self=False)
        weights = (scores - tops[rows]).exp()
        weights = weights / zeros.index_add(0, rows, weights)[rows]
        return torch.zeros_like(q, dtype=torch.float32).index_add(0, rows, weights[..., None] * v[columns]).to(q.dtype)

    routes = {"compiled edge list": compiled(attend)} | ({} if saved["out"].is_cuda else {"edge list": attend})
    return {name: partial(route, rows=saved["rows"], columns=saved["columns"]) for name, route in routes.items()}


def max_aggregation(saved: Saved) -> Routes:
    rows, columns = saved["rows"][:, None].expand(-1, saved["out"].shape[1]), saved["columns"]
    return {
        "scatter_reduce": lambda x: torch.zeros_like(x).scatter_reduce(
            0, rows, x.index_select(0, columns), "amax", include_self=False
        )
    }


def sampled_products(saved: Saved) -> Routes:
    """sampled_addmm and embedding_bag, a head at a time, with the backward pass written out."""
    rows, columns, nodes = saved["rows"], saved["columns"], len(saved["out"])
    offsets = torch.searchsorted(rows, torch.arange(nodes + 1))
    pattern = torch.sparse_csr_tensor(offsets, columns, torch.zeros(len(rows)), (nodes, nodes))
    turned = columns.argsort(stable=True)
    turned_rows, turned_offsets = rows[turned], torch.searchsorted(columns[turned], torch.arange(nodes + 1))
    scale = saved["out"].shape[-1] ** -0.5

    def sddmm(a: Tensor, b: Tensor) -> Tensor:
        return torch.sparse.sampled_addmm(pattern, a, b.T, beta=0).values()

    def spmm(values: Tensor, x: Tensor) -> Tensor:
        return F.embedding_bag(columns, x, offsets[:-1], mode="sum", per_sample_weights=values)

    def turned_spmm(values: Tensor, x: Tensor) -> Tensor:
        weights = values.index_select(0, turned)
        return F.embedding_bag(turned_rows, x, turned_offsets[:-1], mode="sum", per_sample_weights=weights)

    def by_row(values: Tensor, how: str) -> Tensor:
        return torch.segment_reduce(values, how, offsets=offsets, unsafe=True).index_select(0, rows)

    def forward(context: Any, *inputs: Tensor) -> Tensor:
        context.heads = []
        for q, k, v in zip(*(x.transpose(0, 1).contiguous() for x in inputs), strict=True):
            scores = sddmm(q, k).mul_(scale)
            weights = scores.sub_(by_row(scores, "max")).exp_()
            context.heads.append((q, k, v, weights.div_(by_row(weights, "sum"))))
        return torch.stack([spmm(weights, v) for _, _, v, weights in context.heads], 1)

    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        gradients = []
        for (q, k, v, weights), own in zip(context.heads, upstream.transpose(0, 1).contiguous(), strict=True):
            slopes = sddmm(own, v)
            slopes.sub_(by_row(slopes * weights, "sum")).mul_(weights).mul_(scale)
            gradients.append((spmm(slopes, k), turned_spmm(slopes, q), turned_spmm(weights, own)))
        return tuple(torch.stack(heads, 1) for heads in zip(*gradients, strict=True))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    node: Any = type("SampledAttention", (torch.autograd.Function,), methods)
    return {"sampled_addmm, embedding_bag": node.apply}


def evoformer(saved: Saved) -> Routes:
    mask = saved["mask"]

    def formula(q: Tensor, k: Tensor, v: Tensor, pair: Tensor) -> Tensor:
        q, k, v = (x.transpose(2, 3) for x in (q, k, v))
        return ((q @ k.transpose(3, 4) * q.shape[-1] ** -0.5 + mask + pair).softmax(-1) @ v).transpose(2, 3)

    def by_flex(q: Tensor, k: Tensor, v: Tensor, pair: Tensor) -> Tensor:
        keys, pairs = mask[0, :, 0, 0], pair[0, 0]
        heads = (x[0].transpose(1, 2) for x in (q, k, v))
        return flex_attention(*heads, score_mod=lambda s, n, h, i, j: s + keys[n, j] + pairs[h, i, j]).transpose(1, 2)[
            None
        ]

    return {"FlexAttention": compiled(by_flex, mode=TUNED)} if mask.is_cuda else {"compiled formula": compiled(formula)}


def quadtree_level(saved: Saved) -> Routes:
    def attend(q: Tensor, k: Tensor, v: Tensor, index: Tensor) -> Tensor:
        sample = torch.arange(q.shape[0], device=q.device)[:, None, None, None]
        head = torch.arange(q.shape[3], device=q.device)
        scores = (q[:, :, :, None] * k[sample, index, head][:, :, None]).sum(-1) * q.shape[-1] ** -0.5
        return (scores.softmax(3)[..., None] * v[sample, index, head][:, :, None]).sum(3)

    return {"compiled gather": partial(compiled(attend), index=saved["index"])}


def scaled_index_add(saved: Saved) -> Routes:
    x, index = saved["x"], saved["index"]
    return {"compiled": compiled(lambda source, scaling: torch.index_add(x, 0, index, scaling * source, alpha=0.5))}


def index_select_cat(saved: Saved) -> Routes:
    first, second = saved["index0"], saved["index1"]
    return {"compiled": compiled(lambda a, b: torch.cat([a[first].flatten(), b[second].flatten()]))}


def one_row_linear(saved: Saved) -> Routes:
    return {"eager": partial(F.linear, saved["x"], saved["weight"])}


def gpt_step(heads: int, saved: Saved) -> Routes:
    weights = {name: x.requires_grad_() for name, x in saved.items() if "." in name}
    tokens, targets = saved["tokens"], saved["targets"]
    layers = sum(name.endswith("norm1.weight") for name in weights)
    optimizer = torch.optim.AdamW(weights.values(), fused=True, capturable=tokens.is_cuda)

    def linear(x: Tensor, name: str) -> Tensor:
        return F.linear(x, weights[name + "weight"], weights[name + "bias"])

    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], weights[name + "weight"], weights[name + "bias"])

    def loss() -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda, cache_enabled=False):
            # As in Lacuna's model, the residual stream has 16 bits on a GPU.
            x = F.embedding(tokens, weights["symbols.weight"]).to(torch.bfloat16 if tokens.is_cuda else torch.float32)
            for block in (f"blocks.{layer}." for layer in range(layers)):
                projected = linear(norm(x, block + "norm1."), block + "self_attn.in_proj_")
                q, k, v = projected.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
                mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
                x = x + linear(mixed, block + "self_attn.out_proj.")
                hidden = F.gelu(linear(norm(x, block + "norm2."), block + "mlp.fc1."), approximate="tanh")
                x = x + linear(hidden, block + "mlp.fc2.")
            return F.cross_entropy(linear(norm(x, "norm."), "head.").flatten(0, 1), targets.flatten())

    found = torch.cat([x.flatten() for x in torch.autograd.grad(loss(), [weights[name] for name in sorted(weights)])])
    error = float((found - saved["gradients"]).norm() / found.norm())
    if not error < (3e-2 if tokens.is_cuda else 1e-3):
        raise SystemExit(f"gpt: the gradients of Lacuna and PyTorch differ by {error:.2g}")

    def step(find_loss: Route) -> Tensor:
        optimizer.zero_grad()
        result = find_loss()
        result.backward()
        optimizer.step()
        return result.detach()

    return {"compiled": partial(step, compiled(loss))}
