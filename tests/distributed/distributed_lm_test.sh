#!/usr/bin/env bash
# Runs the example as a user does, beside char_lm.
set -euo pipefail
source tests/distributed/launch.sh
char_lm=$(readlink -f "$2")
source tests/support/example.sh

for line in $(seq 60); do echo "Line $line of the text is much like line $((line * 7 % 13))."; done >text.txt
flags=(--data text.txt --device cpu --dtype f32 --steps 10 --window 8)

"$char_lm" "${flags[@]}" --out alone >alone.log
expected=$(tail -n 1 alone.log)

expect_same_loss() {
  local log
  log=$("$@")
  [[ $(grep -c val_loss= <<<"$log") == 1 ]] || fail "$* printed: $log"
  awk -F = -v expected="${expected#*=}" 'END { exit !($1 == "val_loss" && ($2 - expected) ^ 2 < 0.0005 ^ 2) }' <<<"$log" ||
    fail "$* ended with ${log##*$'\n'}, not $expected"
}

"$program" "${flags[@]}" --out one >one.log
cmp alone/checkpoint.safetensors one/checkpoint.safetensors || fail "one rank is not char_lm"
expect_same_loss "$program" "${flags[@]}" --processes 2
expect_same_loss ranks 3 "$program" "${flags[@]}" --split sequence

# One run, passed from char_lm to 5 ranks with uneven shares of the batch, and on to 2 that split the sequence.
"$char_lm" "${flags[@]}" --out relay --pause-at 3 >relay.log
"$program" "${flags[@]}" --out relay --resume --pause-at 6 --processes 5 | grep 'Saved step 6' || fail "it did not pause"
expect_same_loss "$program" "${flags[@]}" --out relay --resume --processes 2 --split sequence
[[ $(ls relay) == "$(ls alone)" ]] || fail "--out wrote $(ls relay)"

# With fewer sequences than ranks, one rank has none.
expected=$("$program" "${flags[@]}" --batch 1 | tail -n 1)
[[ $expected != "$(tail -n 1 alone.log)" ]] || fail "--batch changed nothing"
expect_same_loss "$program" "${flags[@]}" --batch 1 --processes 2

refuses 'another --batch, 12' "${flags[@]}" --resume alone --batch 1
SLURM_STEP_NUM_TASKS=2 refuses --mpi=pmix --processes 2
refuses --split --split heads
refuses --processes --processes 0
refuses 'missing.txt does not exist' --data missing.txt --processes 2
if ranks 2 "$program" --processes 3 2>nested.log; then fail "--processes was accepted against mpirun's count"; fi
grep -q 'has started 2' nested.log || fail "$(cat nested.log)"
