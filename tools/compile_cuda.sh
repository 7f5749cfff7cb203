#!/usr/bin/env bash
# Usage: compile_cuda.sh NVCC HEADERS UNUSED ARGUMENTS...
# Runs nvcc, then lists in UNUSED the HEADERS that it did not read, so that editing those rebuilds nothing.
set -euo pipefail
nvcc=$1 headers=$2 unused=$3
shift 3
"$nvcc" "$@" -MMD -MF "$unused.d"
grep -vE 'lacuna_(env|cuda)/' "$headers" | grep -vxFf <(tr -s ' ' '\n' <"$unused.d") >"$unused" || true
echo "$headers" >>"$unused"
rm "$unused.d"
