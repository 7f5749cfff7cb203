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
baseline() { sed -n "s/^$1_test_accuracy=//p" log; }
awk -v common="$(baseline commonest_class)" -v spread="$(baseline label_propagation)" \
  'BEGIN { exit !(common > 0.15 && common < 0.25 && spread > 0.4) }' || fail "the baselines are wrong: $(cat log)"

short_run() { "$program" --epochs 1 --device cpu --seed "$1" | grep -v ^Kept; }
[[ $(short_run 1) == "$(short_run 1)" && $(short_run 1) != "$(short_run 2)" ]] || fail "--seed does not decide the run"

mkdir graph
refuses 'missing is not a folder' --data missing
refuses 'adjacency.mtx' --data graph
printf '%%%%MatrixMarket matrix coordinate pattern general\n2 2 1\n1 3\n' >graph/adjacency.mtx
refuses 'line 3: the column is 3' --data graph
refuses '--model' --model gcn

# Two groups of three nodes. The last node of each has no label.
printf '%%%%MatrixMarket matrix coordinate pattern general\n6 6 4\n1 3\n1 5\n2 4\n2 6\n' >graph/adjacency.mtx
printf '%%%%MatrixMarket matrix coordinate pattern general\n6 2 6\n1 1\n2 2\n3 1\n4 2\n5 1\n6 2\n' >graph/features.mtx
list() { printf '\x93NUMPY\x01\0\x50\0%-79s\n%b' "{'descr': '|i1', 'fortran_order': False, 'shape': ($2,)}" "$3" >"graph/$1.npy"; }
list labels 6 '\0\1\0\1\xff\xff' && list train 2 '\0\1' && list val 2 '\2\3'
without_answers() {
  [[ $("$program" --data graph --epochs 100 --out results | tail -n 1) == val_accuracy=1.000 ]] || fail "it needs the answers"
  [[ $(cut -d , -f 1,2 results/predicted_classes.csv | xargs) == 'node,class 0,0 1,1 2,0 3,1 4,0 5,1' ]] || fail "the predictions are wrong"
}
without_answers
cp results/predicted_classes.csv earlier.csv
list test 2 '\4\5' && without_answers
cmp earlier.csv results/predicted_classes.1.csv || fail "a second run destroyed the first one's results"
list val 2 '\2\4'
refuses 'has no label' --data graph
