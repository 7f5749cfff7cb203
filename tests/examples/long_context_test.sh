#!/usr/bin/env bash
# Runs the example as a user does.
set -euo pipefail
source tests/support/example.sh

small=(--length 64 --budget 16 --block 4 --width 32)
"$program" "${small[@]}" --methods window,dsa --steps 300 --batch 32 >log
recall=$(tail -n 1 log | sed -n 's/^recall=//p')
window=$(awk '$1 == "window" && NF == 4 { print $2 }' log)
awk -v recall="$recall" -v window="$window" 'BEGIN { exit !(recall > 0.8 && window < 0.4) }' ||
  fail "DSA recalls $recall and the window $window"

seq 1000 >numbers.txt
short_run() { "$program" "${small[@]}" --data numbers.txt --steps 4 --batch 1 --device cpu "$@" | tail -n 1; }
[[ $(short_run --out pictures) == val_loss=* && -s pictures/nsa.svg ]] || fail "a text gives no loss or no pictures"
[[ $(short_run --seed 1) == "$(short_run --seed 1)" && $(short_run --seed 1) != "$(short_run)" ]] || fail "--seed does not decide the run"

for method in dense moba nsa dsa; do
  refuses 'diverged' "${small[@]}" --methods "$method" --steps 5 --batch 1 --learning-rate 1e30
done
refuses 'diverged' "${small[@]}" --methods dense --steps 1 --batch 1 --learning-rate 1e30
refuses 'too short' --data numbers.txt
refuses 'does not exist' --data missing.txt
refuses 'must hold 4 blocks' --budget 8
refuses '--methods' --methods lsh
