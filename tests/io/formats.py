#!/usr/bin/env python3
"""Usage: tests/io/formats.py READ_ANY FOLDER

Checks that each of the formats' public test files loads to SciPy's or NumPy's values, or is refused with a reason.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import scipy.io
import scipy.sparse
from safetensors.numpy import load_file

# Files that the other library reads, and why Lacuna does not.
SOUND_REASONS = ("complex numbers", "holds records", "pickled", "(text)", "too large", "does not fit")
# These break the format, though SciPy lets them pass.
MALFORMED = "/invalid/"


def sparse_parts(matrix):
    coo = scipy.sparse.coo_array(matrix)
    coo.sum_duplicates()
    return {"shape": np.array(coo.shape), "rows": coo.row, "columns": coo.col, "values": coo.data}


def tidied(path, work):
    """SciPy reads no vectors and little loose layout, so it gets the same numbers as a tidy matrix."""
    banner, *rest = (line.strip() for line in path.read_text().strip().splitlines())
    lines = [line.split() for line in rest if line and not line.startswith("%")]
    if " vector " in banner:
        for words in lines if "coordinate" in banner else lines[:1]:
            words.insert(1, "1")
    banner = "%%" + banner.lstrip("%").replace(" vector ", " matrix ")
    (work / "tidy.mtx").write_text("\n".join([banner, *map(" ".join, lines), ""]))
    return work / "tidy.mtx"


def expected_of(path, work):
    if path.suffix == ".mtx":
        return sparse_parts(scipy.io.mmread(tidied(path, work)))
    if path.suffix == ".safetensors":
        return load_file(path)
    if path.suffix == ".npy":
        return {"array": np.load(path)}
    arrays = dict(np.load(path))
    return sparse_parts(scipy.sparse.load_npz(path)) if "format" in arrays else arrays


def check(reader, path, work, expected, *name):
    """Returns the reason for a refusal, or None."""
    result = subprocess.run([reader, path, work / "found.safetensors", *name], capture_output=True, text=True)
    if result.returncode != 0:
        assert result.returncode == 1 and path.name in result.stderr, result.stderr
        sound = expected is None or MALFORMED in str(path) or any(reason in result.stderr for reason in SOUND_REASONS)
        assert sound, result.stderr
        return result.stderr.rpartition(path.name)[2].lstrip('":, ').rstrip()
    assert expected is not None, f"{path} loads, but the other library refuses it"
    found = load_file(work / "found.safetensors")
    assert found.keys() == expected.keys(), path
    for key, values in expected.items():
        assert np.array_equal(found[key], values, equal_nan=True), f"{path}: {key} is {found[key]}, not {values}"
    return None


def main(reader, folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    refused = 0
    for path in paths:
        with tempfile.TemporaryDirectory() as name:
            work = Path(name)
            try:
                expected = expected_of(path, work)
            except (ValueError, OverflowError, IndexError):
                expected = None
            if reason := check(reader, path, work, expected):
                refused += 1
                print(f"refused {path.relative_to(folder)}: {reason}")
                for key, values in (expected or {}).items() if path.suffix == ".npz" else ():
                    check(reader, path, work, {key: values}, key)
    assert paths
    print(f"{len(paths) - refused} files load to the same values, and {refused} are refused")


if __name__ == "__main__":
    main(*sys.argv[1:])
