# shellcheck shell=bash
# For the tests of the examples: takes the program from $1, and moves to an empty folder.
program=$(readlink -f "$1")
# shellcheck disable=SC2034
data=$PWD/tests/data/$(basename "$1")
cd "$TEST_TMPDIR" || exit

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

refuses() {
  local expected=$1 output
  shift
  if output=$("$program" "$@" 2>&1); then fail "$* was accepted"; fi
  [[ $output == *"$expected"* ]] || fail "$* said: $output"
}
