#!/usr/bin/env python3
"""Times windowed attention in Lacuna and by PyTorch's fastest known route, turn about, and prints a table."""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Workload:
    device: str
    batch: int
    heads: int
    length: int
    width: int
    window: int

    @property
    def name(self) -> str:
        """As in attention.cc."""
        return f"{self.device}/window{self.window}/n{self.length}/d{self.width}"

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < self.window)

    def mask(self) -> Tensor:
        index = torch.arange(self.length, device=self.device)
        return self.allows(index[:, None], index[None, :])


WORKLOADS = [
    Workload("cpu", 1, 4, 4096, 64, 256),
    Workload("cuda", 2, 16, 8192, 64, 1024),
    Workload("cuda", 2, 16, 8192, 128, 1024),
]


def tuned_flex(work: Workload) -> Attention:
    blocks = create_block_mask(lambda b, h, i, j: work.allows(i, j), None, None, work.length, work.length)
    tuned = torch.compile(flex_attention, dynamic=False, mode="max-autotune-no-cudagraphs")
    attend: Attention = partial(tuned, block_mask=blocks)
    return attend


def chunked_sdpa(work: Workload, chunk: int) -> Attention:
    """Cuts the queries into chunks, and gives each the keys of its own chunk and of the window before it."""
    count, span = work.length // chunk, chunk + work.window
    queries = torch.arange(work.length).view(count, chunk, 1)
    keys = torch.arange(-work.window, work.length).unfold(0, span, chunk).view(count, 1, span)
    bias = torch.where(work.allows(queries, keys) & (keys >= 0), 0.0, -torch.inf)[None]

    def spans(x: Tensor) -> Tensor:
        parts = F.pad(x, (0, 0, work.window, 0)).view(-1, count + work.window // chunk, chunk, work.width)
        return torch.cat([parts[:, i : i + count] for i in range(span // chunk)], 2)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q.view(-1, count, chunk, work.width), spans(k), spans(v), bias).reshape(
            q.shape
        )

    return attend


def peers(work: Workload) -> dict[str, Attention]:
    if work.device == "cuda":
        return {"FlexAttention, autotuned": tuned_flex(work)}
    return {f"SDPA over chunks of {chunk}": chunked_sdpa(work, chunk) for chunk in (64, 128, 256)}


def peer_ms(call: Callable[[], object], device: str) -> float:
    """Measures as timing.cc does. On a GPU it replays a CUDA graph, so that Python's overhead is not counted."""
    for _ in range(3):
        call()
    calls = 1
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            call()
        call, calls = graph.replay, 10
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(10):
        for _ in range(calls):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
    return (time.perf_counter() - start) / (10 * calls) * 1e3


def lacuna_ms(binary: str, name: str) -> float:
    command = [binary, f"--benchmark_filter=^{name}/", "--benchmark_format=json"]
    return float(
        json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["benchmarks"][0]["real_time"]
    )


def compare(binary: str, work: Workload, rounds: int) -> None:
    dtype = torch.bfloat16 if work.device == "cuda" else torch.float32
    shape = (work.batch, work.heads, work.length, work.width)
    q, k, v, upstream = (torch.randn(shape, dtype=dtype, device=work.device, requires_grad=True) for _ in range(4))
    routes = peers(work)
    expected = F.scaled_dot_product_attention(q, k, v, work.mask()).detach().float()
    for peer, attend in routes.items():
        if not (attend(q, k, v).float() - expected).norm() < 0.02 * expected.norm():
            raise SystemExit(f"{peer} gives a wrong result, so its time would mean nothing")

    def run(attend: Attention, passes: str) -> None:
        out = attend(q, k, v)
        if passes == "both":
            torch.autograd.grad(out, (q, k, v), upstream)

    for passes in ("forward", "both"):
        own = []
        theirs: dict[str, list[float]] = {peer: [] for peer in routes}
        for _ in range(rounds):
            own.append(lacuna_ms(binary, f"{work.name}/{passes}"))
            for peer, attend in routes.items():
                theirs[peer].append(peer_ms(partial(run, attend, passes), work.device))
        best_ms, best = min((statistics.median(times), peer) for peer, times in theirs.items())
        own_ms = statistics.median(own)
        print(
            f"| {work.name} | {passes} | {own_ms:.3g} | {best} | {best_ms:.3g} | {best_ms / own_ms:.2f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the program that //benchmarks builds")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="each figure is the median of this many")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"PyTorch {torch.__version__}, {hardware}\n")
    print("| Workload | Passes | Lacuna ms | Best peer | Peer ms | Speed-up |\n|---|---|---|---|---|---|")
    for work in WORKLOADS:
        if work.device == arguments.device:
            compare(arguments.binary, work, arguments.rounds)


if __name__ == "__main__":
    main()
