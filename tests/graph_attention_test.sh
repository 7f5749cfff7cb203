#!/usr/bin/env bash
# Runs the example as a user does.
set -euo pipefail
source tests/support/example.sh

for model in gat transformer; do
  "$program" --model "$model" --epochs 150 >log
  grep -q 'generated graph, not real data' log || fail "the generated graph is not labelled"
  accuracy=$(tail -n 1 log | sed -n 's/^test_accuracy=//p')
  awk -v accuracy="$accuracy" 'BEGIN { exit !(accuracy > 0.4) }' || fail "$model reaches $accuracy, and guessing gives 0.2"
done

short_run() { "$program" --epochs 1 --device cpu --seed "$1"; }
[[ $(short_run 1) == "$(short_run 1)" && $(short_run 1) != "$(short_run 2)" ]] || fail "--seed does not decide the run"

mkdir graph
refuses 'missing is not a folder' --data missing
refuses 'adjacency.mtx' --data graph
printf '%%%%MatrixMarket matrix coordinate pattern general\n2 2 1\n1 3\n' >graph/adjacency.mtx
refuses 'line 3: the column is 3' --data graph
refuses '--model' --model gcn
