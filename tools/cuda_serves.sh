#!/usr/bin/env bash
# Usage: tools/cuda_serves.sh CUDA_HOME
# Succeeds if this machine has a GPU that a build with that toolkit can use. If it has a GPU, but something stands
# in the way, one line says what.
set -uo pipefail
nvcc=$1/bin/nvcc
oldest_toolkit=12.4

refuse() {
  echo "Lacuna is built for the CPU alone, since $1. Pass --config=cpu to hide this line." >&2
  exit 1
}
is_older() { ! printf '%s\n' "$2" "$1" | sort --check=quiet --version-sort; }

[[ $(nvidia-smi -L 2>/dev/null) == GPU* ]] || exit 1

newest_gpu=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -E '^[0-9.]+$' | sort --version-sort | tail -n 1)
if [[ -n $newest_gpu ]] && is_older "$newest_gpu" 8.0; then refuse "the GPU has compute capability $newest_gpu, and it needs 8.0"; fi

[[ -x $nvcc ]] || refuse "there is no $nvcc: set CUDA_HOME to the CUDA toolkit"
toolkit=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
if is_older "$toolkit" $oldest_toolkit; then refuse "the CUDA toolkit is $toolkit, and it needs $oldest_toolkit"; fi

# A driver runs the machine code of any toolkit with its own major version, or an earlier one.
driver=$(nvidia-smi | sed -n 's/.*CUDA Version: *\([0-9.]*\).*/\1/p')
if [[ -n $driver ]] && is_older "$driver" "${toolkit%.*}"; then refuse "the driver is for CUDA $driver, and the toolkit is $toolkit"; fi

# This finds a toolkit that lacks a library, or that refuses the machine's compiler.
if ! errors=$("$nvcc" -ccbin "${CC:-gcc}" -std=c++20 -E -x cu -include cublasLt.h,cusparse.h,nvtx3/nvToolsExt.h /dev/null 2>&1 >/dev/null); then
  refuse "nvcc says \"$(grep -m 1 -oE '(fatal|error).*' <<<"$errors")\""
fi
