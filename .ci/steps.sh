# shellcheck shell=bash disable=SC2034
# What both scripts share. They end with a count, in which each unit test and each other step is one.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
shared=${LACUNA_SHARED:-../shared}
bazel_options=(--config=strict --noshow_progress)
test_options=()
if [[ -d $shared ]]; then test_options+=("--test_env=LACUNA_SHARED=$(realpath "$shared")"); fi
passed=0 failed=0 skipped=0

step() {
  local start=$SECONDS
  echo "== $*"
  if "$@"; then
    passed=$((passed + 1))
    echo "== passed in $((SECONDS - start)) s"
  else
    failed=$((failed + 1))
    echo "== FAILED: $*"
  fi
}

# The longest repetitions are slow under the sanitizers. The cases with one-word names stand for the others in the checks
# by finite differences.
sanitize() {
  local repetitive='*OnRealMatrices*:AttentionCases.*_*/derivatives:SelectionCases.*_*/derivatives:*MemoryIsFlatOver*'
  ./bazelw test --config=asan "$1" --test_filter="-$repetitive" --test_sharding_strategy=forced=2 --noshow_progress "${test_options[@]}"
}

finish() {
  echo "$passed passed, $failed failed, $skipped skipped"
  ((failed == 0))
}
