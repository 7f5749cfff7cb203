#!/usr/bin/env python3
"""Downloads a Planetoid citation graph, and writes the folder that graph_attention's --data takes. It needs NumPy.

The graphs are those of Sen and others (2008), with the split of Yang, Cohen and Salakhutdinov (2016).
"""

import argparse
import collections
import io
import pickle
import urllib.request
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

SOURCE = "https://raw.githubusercontent.com/kimiyoung/planetoid/af6abf4/data"
VALIDATION_NODES = 500


class SparseRows:
    """Receives the fields of a pickled SciPy CSR matrix."""

    indptr: Any
    indices: Any
    data: Any
    _shape: tuple[int, int]

    def entries(self, nodes: Iterable[int]) -> list[tuple[int, int, float]]:
        return [
            (node, int(self.indices[at]), float(self.data[at]))
            for row, node in enumerate(nodes)
            for at in range(self.indptr[row], self.indptr[row + 1])
        ]


class DataUnpickler(pickle.Unpickler):
    """Builds only the types that these files hold, since a pickle can otherwise run any code."""

    def find_class(self, module: str, name: str) -> Any:
        known = {
            ("scipy.sparse.csr", "csr_matrix"): SparseRows,
            ("numpy.core.multiarray", "_reconstruct"): np.empty(0).__reduce__()[0],
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("collections", "defaultdict"): collections.defaultdict,
            ("__builtin__", "list"): list,
        }
        if (module, name) not in known:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}, which no Planetoid file does")
        return known[module, name]


def fetch(source: str, name: str) -> bytes:
    if "://" not in source:
        return (Path(source) / name).read_bytes()
    with urllib.request.urlopen(f"{source}/{name}", timeout=60) as response:
        return bytes(response.read())


def write_matrix(path: Path, kind: str, shape: tuple[int, int], entries: list[Any]) -> None:
    lines = [f"%%MatrixMarket matrix coordinate {kind}", f"{shape[0]} {shape[1]} {len(entries)}"]
    lines += [" ".join(map(str, (row + 1, column + 1, *value))) for row, column, *value in sorted(entries)]
    path.write_text("\n".join(lines) + "\n")


def convert(graph: str, source: str, folder: Path) -> None:
    def load(part: str) -> Any:
        return DataUnpickler(io.BytesIO(fetch(source, f"ind.{graph}.{part}")), encoding="latin1").load()

    links, features, test_features, labels, test_labels = map(load, ("graph", "allx", "tx", "ally", "ty"))
    labelled = len(load("y"))
    # The test rows are stored in this order. Citeseer lists some nodes nowhere: they get no features and label 0.
    test = [int(word) for word in fetch(source, f"ind.{graph}.test.index").split()]
    nodes = max(len(labels), max(test) + 1, max(links) + 1)
    classes = np.zeros(nodes, np.int64)
    classes[: len(labels)] = labels.argmax(1)
    classes[test] = test_labels.argmax(1)
    edges = {(max(node, other), min(node, other)) for node in links for other in links[node] if node != other}

    folder.mkdir(parents=True, exist_ok=True)
    write_matrix(folder / "adjacency.mtx", "pattern symmetric", (nodes, nodes), list(edges))
    entries = features.entries(range(len(labels))) + test_features.entries(test)
    write_matrix(folder / "features.mtx", "real general", (nodes, features._shape[1]), entries)
    splits = {"train": range(labelled), "val": range(labelled, labelled + VALIDATION_NODES), "test": sorted(test)}
    for name, numbers in {"labels": classes, **splits}.items():
        np.save(folder / f"{name}.npy", np.array(numbers, np.int64))
    print(f"Wrote {folder}: {nodes} nodes, {len(edges)} edges")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graph", choices=["cora", "citeseer", "pubmed"])
    parser.add_argument("folder", type=Path, help="where to write")
    parser.add_argument("--source", default=SOURCE, help="a URL or a folder with the ind.* files")
    arguments = parser.parse_args()
    try:
        convert(arguments.graph, arguments.source, arguments.folder)
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        raise SystemExit(f"Cannot convert {arguments.graph} from {arguments.source}: {error}") from error


if __name__ == "__main__":
    main()
