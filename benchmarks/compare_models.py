#!/usr/bin/env python3
"""Times a whole step of each model in Lacuna and in compiled PyTorch, and checks that their gradients agree.

It needs PyTorch. The peers compile side by side, in a process each, and are then timed one at a time.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import report
import torch
from common import keep_freed_memory, load
from model_peers import Model


def error_of(found: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    errors = sum(float((a.float() - b.float()).square().sum()) for a, b in zip(found, expected, strict=True))
    return float((errors / sum(float(b.float().square().sum()) for b in expected)) ** 0.5)


def prepared(name: str, dump: Path, device: str, in_bf16: bool) -> tuple[Callable[[], object], float]:
    """A call that takes one step, and how far its gradients, or a decoder's logits, are from Lacuna's."""
    data, on_gpu = load(dump, device), device == "cuda"

    def part(prefix: str) -> dict[str, torch.Tensor]:
        return {key.removeprefix(prefix): data.pop(key) for key in list(data) if key.startswith(prefix)}

    weights, gradients = part("weights."), part("gradients.")
    run = getattr(Model(weights, data, in_bf16), name)()
    if not gradients:
        logits = run()
        return torch.compile(lambda: run().float().argmax(-1), dynamic=False), error_of([logits], [data["out"]])
    compiled = torch.compile(run, dynamic=False)
    learned = [weights[key].requires_grad_() for key in gradients]
    optimizer = torch.optim.AdamW(learned, 1e-4, fused=True, capturable=on_gpu)

    def find_gradients() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=in_bf16, cache_enabled=False):
            loss = compiled()
        loss.backward()

    def step() -> None:
        find_gradients()
        torch.nn.utils.clip_grad_norm_(learned, 1.0)
        optimizer.step()

    find_gradients()
    return step, error_of([weight.grad for weight in learned], list(gradients.values()))


def milliseconds(call: Callable[[], object], device: str) -> float:
    """Measures as models/main.cc does."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        getattr(torch, device).synchronize()
        return 1000 * (time.perf_counter() - start) / calls

    timed(4)
    calls = max(1, min(100, int(50 / timed(1))))
    return statistics.median(timed(calls) for _ in range(5))


def time_peer(
    folder: Path, device: str, in_bf16: bool, all_ready: Any, turn: Any, name: str
) -> tuple[float, float, float]:
    """Its milliseconds, its peak MiB on a GPU, and its error."""
    warnings.filterwarnings("ignore")
    try:
        if device == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
            torch.autograd.set_multithreading_enabled(False)
        step, error = prepared(name, folder / f"{name}.safetensors", device, in_bf16)
        step(), step()
        call, peak = step, 0.0
        if device == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                step()
            call, peak = graph.replay, torch.cuda.max_memory_allocated() / 2**20
    finally:
        all_ready.wait()
    with turn:
        return milliseconds(call, device), peak, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the program that //benchmarks/models builds")
    parser.add_argument("names", nargs="*", help="the models; all of them by default")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--bf16", action="store_true", help="the activations of a CPU too are bf16")
    arguments = parser.parse_args()
    keep_freed_memory()
    in_bf16 = arguments.bf16 or arguments.device == "cuda"
    place = "cpu_bf16" if in_bf16 and arguments.device == "cpu" else arguments.device
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, context.Manager() as manager:
        command = [arguments.binary, place, *arguments.names]
        output = subprocess.check_output(command, text=True, env=os.environ | {"LACUNA_DUMP": folder})
        own = {name: (float(ms), float(peak)) for name, ms, peak in map(str.split, output.splitlines())}
        work = partial(time_peer, Path(folder), arguments.device, in_bf16, manager.Barrier(len(own)), manager.Lock())
        with ProcessPoolExecutor(len(own), context) as pool:
            peers = {name: pool.submit(work, name) for name in own}

    rows = [["Model", "ms", "PyTorch's ms", "Speed-up", "MiB", "PyTorch's MiB", "Difference"]]
    faults = []
    for name, (ms, peak) in own.items():
        if failure := peers[name].exception():
            faults.append(f"{name}: PyTorch failed: {failure}")
            continue
        peer_ms, peer_peak, error = peers[name].result()
        speed_up = f"{peer_ms / ms:.2f}"
        rows.append(
            [name, *map(report.figure, (ms, peer_ms)), speed_up, *map(report.figure, (peak, peer_peak)), f"{error:.2g}"]
        )
        if not error < (5e-2 if in_bf16 else 1e-3):
            faults.append(f"{name}: Lacuna and PyTorch differ by {error:.2g}")
    print(report.table(rows), end="")
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
