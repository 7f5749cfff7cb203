#!/usr/bin/env bash
# Usage: tests/examples/real_data.sh FOLDER [BAZEL_OPTION...]
# Trains the examples on public data and checks what they reach. docs/contributing.md says what FOLDER holds.
set -euo pipefail
data=$(realpath "$1")/data
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

result=$(./bazelw run "${@:2}" //examples:char_lm -- --data "$data/text/tinyshakespeare.txt" --preset small --steps 2000 --device cpu | tail -n 1)
echo "Tiny Shakespeare: $result"
awk -F = '{ exit !($1 == "val_loss" && $2 > 0 && $2 <= 1.90) }' <<<"$result"

result=$(./bazelw run "${@:2}" //examples:pretrain -- --data "$data/text/tinyshakespeare.txt" --out "$work/pretrained" --device cpu | tail -n 1)
echo "Tiny Shakespeare: $result"
awk -F = '{ exit !($1 == "bits_per_byte" && $2 > 0 && $2 <= 2.3) }' <<<"$result"

./bazelw build "${@:2}" //examples:graph_attention
mean=$(seq 0 9 | OMP_NUM_THREADS=1 xargs -P "$(nproc)" -I {} bash -c '"$@" | tail -n 1' - \
  bazel-bin/examples/graph_attention --data "$data/graphs/cora" --seed {} --device cpu --out "$work/{}" |
  awk -F = '$1 == "test_accuracy" { total += $2 } END { print total / 10 }')
echo "Cora, mean of 10 seeds: test_accuracy=$mean"
awk -v mean="$mean" 'BEGIN { exit !(mean >= 0.815) }'

python=$(tools/environment.sh lint)/bin/python
"$python" examples/graph_attention/planetoid.py cora "$work" --source "file://$data/graphs/cora_planetoid"
"$python" tests/examples/same_graph.py "$work" "$data/graphs/cora"

result=$(./bazelw run "${@:2}" //examples:protein_contacts -- --data "$data/protein/1dtx" --out "$work" --device cpu | tail -n 1)
echo "Dendrotoxin: $result"
awk -F = '{ exit !($1 == "precision" && $2 >= 0.55) }' <<<"$result"
