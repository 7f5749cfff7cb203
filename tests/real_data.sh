#!/usr/bin/env bash
# Usage: tests/real_data.sh FOLDER [BAZEL_OPTION...]
# Trains the examples on public data and checks what they reach. docs/contributing.md says what FOLDER holds.
set -euo pipefail
data=$(realpath "$1")/data
cd "$(dirname "${BASH_SOURCE[0]}")/.."

result=$(./bazelw run "${@:2}" //examples:char_lm -- --data "$data/text/tinyshakespeare.txt" --preset small --steps 2000 --device cpu | tail -n 1)
echo "Tiny Shakespeare: $result"
awk -F = '{ exit !($1 == "val_loss" && $2 > 0 && $2 <= 1.90) }' <<<"$result"
