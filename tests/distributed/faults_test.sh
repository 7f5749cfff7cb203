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
