#!/usr/bin/env bash
# Usage, from the runfiles of a Bazel target: tools/copy_libraries.sh DIR
# Copies the environment's shared libraries that the target depends on.
set -euo pipefail

cp -fL ../lacuna_env/lib/* "$1"
# These are two names of one OpenMP runtime. Two copies would start two thread pools.
ln -sf libomp.so "$1/libgomp.so.1"
