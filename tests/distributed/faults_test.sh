#!/usr/bin/env bash
# A job with a failing rank must end, say why and leave its last checkpoint. One that hangs meets Bazel's time limit.
set -euo pipefail
source tests/distributed/launch.sh
source tests/support/example.sh

ends_with() {
  local fault=$1 expected=$2 output
  if output=$(ranks 3 "$program" "$fault" "$fault.safetensors" 2>&1); then fail "$fault went unnoticed"; fi
  [[ $output == *$expected* ]] || fail "$fault said: $output"
  [[ $(ranks 2 "$program" resume "$fault.safetensors") == $'step 3\nstep 3' ]] || fail "$fault lost the checkpoint"
}

ends_with throw 'the last rank gives up'
ends_with kill 'signal 9'
ends_with return 'rank 0 is at all_reduce*rank 2 is at the end of its World'
ends_with reshape 'rank 0 is at all_reduce*2, 4*rank 2 is at all_reduce*3, 4'
ends_with thread 'only the thread that started it'
ends_with stuck 'the link is lost'

fails_with() {
  local expected=$1 output
  shift
  if output=$("$@" 2>&1); then fail "$* was accepted"; fi
  [[ $output == *$expected* ]] || fail "$* said: $output"
}

ranks 3 "$program" positions positions.safetensors
for count in 1 4; do
  fails_with 'from 3 ranks that differ in data_position' ranks "$count" "$program" resume positions.safetensors
done

fails_with MPI_THREAD_SINGLE ranks 1 "$program" threadless unwritten.safetensors
for tasks in SLURM_STEP_NUM_TASKS=2 PMI_SIZE=2; do
  fails_with --mpi=pmix env "$tasks" "$program" positions unwritten.safetensors
done
[[ ! -e unwritten.safetensors ]] || fail "a task that was left alone has trained"
SLURM_STEP_NUM_TASKS=1 "$program" positions alone.safetensors
SLURM_STEP_NUM_TASKS=2 ranks 2 "$program" positions joined.safetensors
