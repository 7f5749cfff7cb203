#!/usr/bin/env python3
"""Times every public op and eager PyTorch's turn about, on small and large tensors, and checks that they agree.

The ops are the rows of ops/table.h. A step is the forward pass, and the backward pass too if the op has one.
"""

import argparse
import math
import random
import re
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from common import keep_freed_memory, load
from torch import Tensor

# Each size is drawn from three quarters of these to five quarters.
SIDES = {"small": 96, "cpu": 1024, "cuda": 5120}
# Random results differ, and so does the order in which a sparse product lists a row.
UNCHECKED = re.compile(r"rand|dropout|multinomial|sample_neighbors|matmul\(graph")


def names_for(saved: dict[str, Tensor]) -> dict[str, Any]:
    """What the peers' texts may use."""
    inputs = {name.removeprefix("input_"): x for name, x in saved.items()}
    (m, n), nodes, device = inputs["x"].shape, len(inputs["features"]), inputs["x"].device
    ends = torch.stack((inputs["heads_of"], inputs["tails_of"]))

    def coalesced() -> Tensor:
        return torch.sparse_coo_tensor(ends, inputs["strengths"], (nodes, nodes)).coalesce()

    edges = coalesced()
    graph = edges.to_sparse_csr()

    def subgraph(batch: Tensor) -> Tensor:
        """As PyTorch Geometric does it, without numbering the nodes anew."""
        is_kept = torch.zeros(nodes, dtype=torch.bool, device=device).index_fill_(0, batch, True)
        return edges.values()[is_kept[edges.indices()].all(0)]

    def sample_neighbors(batch: Tensor, count: int) -> Tensor:
        """With replacement, which is less work."""
        begins, lengths = graph.crow_indices()[batch, None], graph.crow_indices().diff()[batch, None]
        drawn = (begins + torch.rand(len(batch), count, device=device) * lengths).long().clamp_(max=graph._nnz() - 1)
        return torch.stack((graph.col_indices()[drawn], graph.values()[drawn]))

    return {
        **vars(torch),
        **vars(torch.nn.functional),
        **inputs,
        **{
            "m": m,
            "n": n,
            "side": len(inputs["cube"]),
            "graph": graph,
            "edges": edges,
            "sparse": inputs["thin"].to_sparse_csr(),
        },
        **{"subgraph": subgraph, "sample_neighbors": sample_neighbors, "sampled_addmm": torch.sparse.sampled_addmm},
        "from_coo": lambda: coalesced().to_sparse_csr(),
        "norm_of_rows": torch.nn.BatchNorm1d(n, device=device),
        "norm_of_images": torch.nn.BatchNorm2d(32, device=device),
    }


def seconds_of(device: str, call: Callable[[], object]) -> float:
    """This and the next two do as ops/main.cc does."""
    synchronize = torch.get_device_module(device).synchronize

    def batch(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return (time.perf_counter() - start) / calls

    batch(1)
    calls = math.ceil(0.002 / batch(1))
    return statistics.median(batch(calls) for _ in range(5))


def digest(x: Tensor) -> float:
    places = torch.arange(x.numel(), dtype=torch.float64, device=x.device)
    return float((x.detach().flatten().double().abs() * (2 + places.sin())).mean())


def measure(device: str, text: str, names: dict[str, Any], inputs: list[Tensor]) -> list[float]:
    run = eval("lambda: " + text, names)
    out = run()
    seed = out.detach().sigmoid().contiguous() if out.requires_grad else None
    if seed is not None:
        out.backward(seed)
    leaves = {x: x.grad for x in inputs if x.grad is not None}
    digests = [digest(out), sum(map(digest, leaves.values()))]

    def both() -> None:
        run().backward(seed)
        for leaf in leaves:
            leaf.grad = None

    forward = seconds_of(device, run)
    return [*digests, forward, forward if seed is None else seconds_of(device, both)]


def compare(arguments: argparse.Namespace, m: int, n: int) -> bool:
    """Prints a table, and returns whether all the results agree."""
    device, agrees, found = arguments.device, True, []
    with tempfile.TemporaryDirectory() as work:
        path = Path(work) / "inputs.safetensors"
        command = [arguments.binary, device, arguments.dtype, str(m), str(n), str(path)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:
            assert program.stdin is not None and program.stdout is not None
            rows = [line.split("\t") for line in iter(lambda: program.stdout.readline().strip(), "")]  # type: ignore[union-attr]
            saved = load(path, device)
            names = names_for(saved)
            print(f"\n| {m} x {n}, {arguments.dtype} | Step, us | PyTorch, us | Speed-up | Forward alone |")
            print("|---|---|---|---|---|")
            for number, (call, peer) in enumerate(rows):
                if not re.search(arguments.only, call):
                    continue
                print(number, file=program.stdin, flush=True)
                ours = [float(figure) for figure in program.stdout.readline().split()]
                theirs = measure(device, peer, names, list(saved.values()))
                allowed = 1e-3 if arguments.dtype == "f32" else 3e-2
                pairs = zip(ours[:2], theirs[:2], strict=True)
                drifts = arguments.dtype == "bf16" and "cumsum" in call  # PyTorch's running sums have 16 bits.
                is_checked = not (drifts or UNCHECKED.search(call))
                is_close = not is_checked or all(math.isclose(*pair, rel_tol=allowed) for pair in pairs)
                agrees = agrees and is_close
                found.append((theirs[3] / ours[3], theirs[2] / ours[2], call))
                figures = f"{ours[3] * 1e6:.1f} | {theirs[3] * 1e6:.1f} | {found[-1][0]:.2f} | {found[-1][1]:.2f}"
                remark = "" if is_close else f" The digests differ: {ours[:2]} and {theirs[:2]}"
                print(f"| `{call}` | {figures} |{remark}", flush=True)
    step, forward = (statistics.geometric_mean(float(row[i]) for row in found) for i in (0, 1))
    worst = ", ".join(f"`{call}` {ratio:.2f}" for ratio, _, call in sorted(found)[:3])
    print(f"\nThe geometric mean of {len(found)} rows is {step:.2f}, and {forward:.2f} forward alone. Worst: {worst}.")
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the program that //benchmarks/ops builds")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--dtype", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--sizes", choices=["small", "large"], nargs="+", default=["small", "large"])
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes; an even one makes widths multiples of 8")
    parser.add_argument("--only", default="", help="a regular expression for Lacuna's calls")
    arguments = parser.parse_args()
    keep_freed_memory()
    warnings.filterwarnings("ignore")
    torch.autograd.set_multithreading_enabled(False)  # Handing over to a GPU's thread would only slow PyTorch.
    torch.backends.cudnn.allow_tf32 = False  # Both sides then compute in the dtype that they are given.
    agrees = True
    for size in arguments.sizes:
        side, draws = SIDES.get(size) or SIDES[arguments.device], random.Random(arguments.seed)
        m, n = (round(side * draws.uniform(0.75, 1.25)) for _ in range(2))
        agrees = compare(arguments, m, n | 1 if arguments.seed % 2 else n // 8 * 8) and agrees
    raise SystemExit(0 if agrees else "Some results differ from PyTorch's.")


if __name__ == "__main__":
    main()
