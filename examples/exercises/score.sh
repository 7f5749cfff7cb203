#!/usr/bin/env bash
# Usage: score.sh PROGRAM [EXERCISE]
# Prints the marks for each exercise, or for one of them with its first failure. It succeeds only on full marks.
set -uo pipefail
program=$1 wanted=${2:-} seconds=30
suites=$("$program" --gtest_list_tests --gtest_filter="*$wanted.*" | grep -o '^[A-Za-z]*[0-9]') ||
  { echo "There is no exercise $wanted; give a number from 1 to 5." >&2 && exit 2; }

all_marks=0 all_tests=0 first_failure=''
for suite in $suites; do
  marks=0 tests=0
  for test in $("$program" --gtest_list_tests --gtest_filter="$suite.*" | awk '/^  / { print $1 }'); do
    # Each test has a process of its own, so that a crash or an endless loop costs one mark.
    said=$(timeout "$seconds" "$program" --gtest_brief=1 --gtest_filter="$suite.$test" 2>&1)
    status=$?
    tests=$((tests + 1))
    case $status in
    0) marks=$((marks + 1)) verdict=passed ;;
    1) verdict=failed ;;
    124) verdict="took over $seconds seconds" ;;
    *) verdict=crashed ;;
    esac
    [[ -z $wanted ]] || printf '  %-48s %s\n' "$test" "$verdict"
    ((status == 0)) || first_failure=${first_failure:-"$test $verdict."$'\n'$(grep -v '^\[[ =]' <<<"$said")}
  done
  printf '%s. %-18s %2d of %d\n' "${suite: -1}" "${suite%?}" "$marks" "$tests"
  all_marks=$((all_marks + marks)) all_tests=$((all_tests + tests))
done

if [[ -z $wanted ]]; then
  echo "Score: $all_marks of $all_tests"
elif [[ -n $first_failure ]]; then
  printf '\n%s\n' "$first_failure"
fi
((all_marks == all_tests))
