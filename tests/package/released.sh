#!/usr/bin/env bash
# Usage: tests/package/released.sh PACKAGE
# Compiles and runs the lessons, the starter and the manual's programs of the last release against this package, after
# taking the steps of CHANGELOG.md that they need.
set -euo pipefail
release=6cba6e4

package=$(realpath "$1")
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
checkout=$PWD libraries=$(tools/environment.sh build) python=$(tools/environment.sh lint)/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git archive "$release" README.md docs examples/lessons examples/starter | tar -x -C "$work"
cd "$work"
ln -s "$checkout/tools" tools
sed -i -f "$checkout/tests/package/upgrade.sed" docs/*.md

# With --update a page need only run, since messages and pictures may change. Code that is as today's has run already.
# shellcheck disable=SC2016
code_of() { sed -n '/^```c/,/^```$/p' "$1"; }
pages=()
for page in README.md docs/*.md; do cmp -s <(code_of "$page") <(code_of "$checkout/$page") || pages+=("$page"); done
((${#pages[@]} == 0)) || "$python" "$checkout/tests/package/manual.py" "$package" "$libraries" --update "${pages[@]}" | tail -n 1

# shellcheck disable=SC2016
printf '%s\0' examples/lessons/*.cc examples/starter/main.cc | xargs -0 -n 1 -P "$(nproc)" sh -c \
  'c++ -std=c++20 -Wall -Werror "$1" -I"$0/include" -L"$0/lib" -llacuna -Wl,-rpath,"$0/lib" -o "$1.out" && "./$1.out" >"$1.log"' "$package"
tail -n 1 examples/starter/main.cc.log | awk '{ exit !($4 > 0 && $4 < 0.1) }'
echo "The programs of $release ran."
