"""The peer for the cost of one op on the tape, and of compiling a small program."""

import subprocess
import time
from pathlib import Path

import torch

# As scalar_ops in training.cc. It prints the median time in milliseconds.
LIBTORCH_PROGRAM = """#include <torch/torch.h>
int main() {
  const auto w = torch::tensor(0.999F, torch::requires_grad()), b = torch::tensor(0.001F, torch::requires_grad());
  std::vector<double> times(101);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    { auto x = b; for (int i = 0; i < 500; ++i) x = x * w + b; x.backward(); }
    time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(times.begin(), times.end());
  std::cout << times[50];
}
"""

LACUNA_PROGRAM = (
    LIBTORCH_PROGRAM.replace(
        "<torch/torch.h>", "<lacuna/lacuna.h>\n#include <algorithm>\n#include <chrono>\n#include <iostream>"
    )
    .replace(", torch::requires_grad())", ").requires_grad(true)")
    .replace("x.backward()", "backward(x)")
    .replace("torch::", "lacuna::")
)


def compile_ms(work: Path, name: str, program: str, includes: list[Path]) -> float:
    (work / f"{name}.cc").write_text(program)
    start = time.perf_counter()
    subprocess.run(
        ["c++", "-std=c++20", "-O2", "-c", f"{name}.cc", *(f"-I{path}" for path in includes)], cwd=work, check=True
    )
    return 1000 * (time.perf_counter() - start)


def compile_both(work: Path) -> tuple[float, float]:
    """Returns Lacuna's time and libtorch's, and leaves the second program in `work` as "libtorch"."""
    root = Path(torch.__file__).parent
    (work / "lacuna").symlink_to(Path(__file__).resolve().parent.parent)
    own = compile_ms(work, "own", LACUNA_PROGRAM, [work])
    theirs = compile_ms(work, "peer", LIBTORCH_PROGRAM, [root / "include", root / "include/torch/csrc/api/include"])
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-ltorch_cpu", "-lc10"]
    subprocess.run(["c++", "peer.o", *libraries, "-o", "libtorch"], cwd=work, check=True)
    return own, theirs
