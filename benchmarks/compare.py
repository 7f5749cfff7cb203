#!/usr/bin/env python3
"""Times Lacuna and its peers turn about on the same tensors, checks that they agree, and writes tables and charts.

It needs PyTorch. Set LACUNA_MATRICES to a folder of .mtx files to add them to the comparison with cuSPARSE.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import everyday_peers
import libtorch
import peers
import report
import rival_peers
import selection_peers
import torch
from common import keep_freed_memory, load
from report import Row

Workloads = dict[str, Callable[[peers.Saved], peers.Routes]]

GPU_PATTERNS: Workloads = {
    "causal": peers.causal,
    "window1024": peers.flex_window,
    "documents": peers.flex_documents,
    **{f"blocks{block}": partial(peers.flex_blocks, block) for block in (128, 64, 32, 16)},
    **{f"causal/n{length}": peers.causal for length in (2048, 32768)},
    **dict.fromkeys(("window1024/n2048", "window1024/n32768", "window256", "window4096"), peers.flex_window),
}
WORKLOADS: dict[str, Workloads] = {
    "cpu": {
        "causal/d64": peers.causal,
        "window256/d64": peers.chunked_window,
        "blocks64/d64": partial(peers.gathered_blocks, 64),
        "blocks16/d64": partial(peers.gathered_blocks, 16),
        "graph/uniform/f32": peers.sampled_products,
        "graph/narrow/f32": peers.edge_list,
        "max_aggregation": peers.max_aggregation,
        "linear/f32": peers.one_row_linear,
        "linear/bf16": peers.one_row_linear,
        "evoformer/64x128": peers.evoformer,
        "gpt/4x128": partial(peers.gpt_step, 4),
    },
    "cuda": {
        **{f"{name}/d{width}": routes for name, routes in GPU_PATTERNS.items() for width in (64, 128)},
        **{f"graph/{graph}/{dtype}": peers.edge_list for graph in ("uniform", "skewed") for dtype in ("bf16", "f32")},
        **{f"evoformer/{size}": peers.evoformer for size in ("128x256", "384x384", "768x768")},
        "graph/narrow/f32": peers.edge_list,
        **{f"everyday/{name}": routes for name, routes in everyday_peers.WORKLOADS.items()},
        "quadtree_level": peers.quadtree_level,
        "scaled_index_add": peers.scaled_index_add,
        "index_select_cat": peers.index_select_cat,
        "gpt/4x128": partial(peers.gpt_step, 4),
        "gpt/6x384": partial(peers.gpt_step, 6),
    },
}


class Bench:
    def __init__(self, binary: str, device: str, rounds: int, work: Path) -> None:
        self.binary, self.device, self.rounds, self.work = binary, device, rounds, work

    def lacuna(self, pattern: str, **variables: str) -> dict[str, Any]:
        """The benchmarks that match, by their names without the device."""
        command = [self.binary, f"--benchmark_filter=^{self.device}/{pattern}", "--benchmark_format=json"]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | variables).stdout
        found = json.loads(output or "{}").get("benchmarks", [])
        return {each["name"].partition("/")[2].partition("/iterations")[0]: each for each in found}

    def peer_ms(self, call: Callable[[], object], as_graph: bool = True) -> float:
        """Measures as timing.cc does."""
        for _ in range(3):
            call()
        if self.device == "cpu":
            times: list[float] = []
            while len(times) < 5 or (sum(times) < 0.4 and len(times) < 300):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            return 1000 * statistics.median(times)
        from triton.testing import do_bench

        if as_graph:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                call()
            call = graph.replay
        return float(do_bench(call, warmup=5, rep=100, return_mode="median"))

    def ceilings(self) -> tuple[float, float]:
        """Operations a second in a large product, and bytes a second in a large copy."""
        side, dtype = (8192, torch.bfloat16) if self.device == "cuda" else (2048, torch.float32)
        a, source = torch.randn(side, side, dtype=dtype, device=self.device), torch.randn(1 << 27, device=self.device)
        target = torch.empty_like(source)
        product, copy = self.peer_ms(lambda: a @ a), self.peer_ms(lambda: target.copy_(source), as_graph=False)
        return 2000 * side**3 / product, 2000 * source.nbytes / copy

    def compare(self, name: str) -> list[Row]:
        dump = self.work / "dump.safetensors"
        own = self.lacuna(name + "/", LACUNA_DUMP=str(dump))
        saved = load(dump, self.device)
        dump.unlink()
        inputs = [saved[key] for key in sorted(saved) if key.startswith("input")]
        if name.startswith("everyday/"):
            del inputs[3:]  # The peers are spared the gradients of tables.
        has_rivals = self.device == "cuda" and name.startswith(rival_peers.WORKLOADS)
        rivals = rival_peers.routes(name.partition("/")[0], saved) if has_rivals else {}
        routes = rivals or WORKLOADS[self.device][name](saved)
        if not routes:
            return []

        def run(route: peers.Route) -> tuple[torch.Tensor, ...]:
            out = route(*inputs)
            return (out.detach(), *(torch.autograd.grad(out, inputs, saved["upstream"]) if inputs else ()))

        allowed = 1e-3 if saved["out"].dtype == torch.float32 and (inputs or self.device == "cpu") else 2e-2
        if "skewed" in name and allowed > 1e-3:
            allowed = 5e-2  # The peers sum the thousands of terms of a hub in bfloat16.
        is_random = name == "everyday/causal_dropout"
        for peer, route in () if is_random else routes.items():
            for key, found in zip(("out", *(f"gradient{i}" for i in range(len(inputs)))), run(route), strict=True):
                error = float((found.float() - saved[key].float()).norm() / saved[key].float().norm())
                if not error < allowed:
                    raise SystemExit(f"{name}: Lacuna and {peer} differ by {error:.2g} in {key}")
        if self.rounds == 0:
            return []

        rows = []
        for passes in ("both",) if inputs else ("forward", "launched") if self.device == "cuda" else ("forward",):
            ours, theirs = [], dict[str, list[float]]()
            for turn in range(self.rounds):
                key = f"{name}/{passes}"
                ours.append((self.lacuna(key) if turn > 0 else own)[key]["real_time"])
                for peer, route in routes.items():
                    theirs.setdefault(peer, []).append(self.peer_ms(partial(run, route), passes != "launched"))
            peer_ms, peer = min((statistics.median(times), peer) for peer, times in theirs.items())
            row = Row(name + (", launched" if passes == "launched" else ""), statistics.median(ours), peer, peer_ms)
            row.counters = {
                key: own[f"{name}/{passes}"].get(key, 0) for key in ("flops", "bytes", "plan_ms", "peak_MiB")
            }
            if self.device == "cuda":
                row.counters["peer_MiB"] = peak_mebibytes(partial(run, routes[peer]))
                row.counters["deterministic_ms"] = own.get(f"{name}/deterministic", {}).get("real_time", 0)
            rows.append(row)
        return rows

    def beside_libtorch(self) -> list[Row]:
        own_compile, peer_compile = libtorch.compile_both(self.work)
        ours, theirs = [], []
        for _ in range(self.rounds):
            ours.append(self.lacuna("scalar_ops")["scalar_ops/forward"]["real_time"])
            theirs.append(float(subprocess.run(self.work / "libtorch", check=True, capture_output=True).stdout))
        return [
            Row("1,000 scalar ops", statistics.median(ours), "libtorch", statistics.median(theirs)),
            Row("compiling that program", own_compile, "libtorch", peer_compile),
        ]

    def sweep(self) -> dict[str, tuple[float, float]]:
        own = self.lacuna("sweep/")
        return {name: (each["real_time"], self.peer_ms(everyday_peers.sweep_call(name))) for name, each in own.items()}

    def beside_own_draws(self, name: str) -> list[Row]:
        """Each side draws its own structure, so the results are not compared."""
        calls = selection_peers.WORKLOADS[name]()
        own = self.lacuna(name + "/")
        found = own.get(f"{name}/both") or own[f"{name}/forward"]
        return [
            Row(name, found["real_time"], peer, self.peer_ms(call), {"peak_MiB": found["peak_MiB"]})
            for peer, call in calls.items()
        ]

    def dense_ms(self) -> float:
        """At the size of the dispatch benchmarks."""
        q, k, v, upstream = torch.randn(4, 2, 16, 4096, 64, dtype=torch.bfloat16, device="cuda").unbind()
        inputs = [x.requires_grad_() for x in (q, k, v)]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            attend = torch.nn.functional.scaled_dot_product_attention
            return self.peer_ms(lambda: torch.autograd.grad(attend(*inputs), inputs, upstream))


def peak_mebibytes(call: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return float(torch.cuda.max_memory_allocated() - before) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the program that //benchmarks builds")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, help="each figure is the median of so many; 0 only checks the results")
    parser.add_argument(
        "--only", default="", help="a regular expression for workloads, libtorch, cusparse, dispatch or sweep"
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="a folder, whose earlier results are kept")
    arguments = parser.parse_args()
    device = arguments.device
    keep_freed_memory()
    warnings.filterwarnings("ignore")
    torch._dynamo.config.recompile_limit = 256
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        torch.autograd.set_multithreading_enabled(False)

    def wanted(name: str) -> bool:
        return re.search(arguments.only, name) is not None

    with tempfile.TemporaryDirectory() as work:
        rounds = arguments.rounds if arguments.rounds is not None else 5 if device == "cpu" else 1
        bench = Bench(arguments.binary, device, rounds, Path(work))
        results = report.Results(arguments.out, device)
        if rounds > 0:
            hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
            results.keep("setting", [f"{hardware}, PyTorch {torch.__version__}", *bench.ceilings()])
        for name in filter(wanted, WORKLOADS[device]):
            results.add(bench.compare(name))
        for name in filter(wanted, selection_peers.WORKLOADS if device == "cuda" else ()):
            results.add(bench.beside_own_draws(name))
        if device == "cpu" and wanted("libtorch"):
            results.add(bench.beside_libtorch())
        if device == "cuda" and wanted("cusparse"):
            results.keep("cusparse", {key: each["real_time"] for key, each in bench.lacuna("beside_cusparse/").items()})
        if device == "cuda" and wanted("dispatch"):
            sweep = {key: [each["real_time"], each["label"]] for key, each in bench.lacuna("dispatch/").items()}
            results.keep("dispatch", [bench.dense_ms(), sweep])
        if device == "cuda" and wanted("sweep"):
            results.keep("sweep", bench.sweep())
        if rounds > 0:
            print(results.write_report())


if __name__ == "__main__":
    main()
