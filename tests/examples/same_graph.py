"""Usage: same_graph.py A B. Fails unless two graph folders hold the same data, as SciPy and NumPy read it."""

import sys

import numpy as np
import scipy.io

ours, theirs = sys.argv[1:]
for name in ("adjacency", "features"):
    a, b = (scipy.io.mmread(f"{folder}/{name}.mtx").toarray() for folder in (ours, theirs))
    np.testing.assert_array_equal(a, b, name)
for name in ("labels", "train", "val", "test"):
    np.testing.assert_array_equal(np.load(f"{ours}/{name}.npy"), np.load(f"{theirs}/{name}.npy"), name)
