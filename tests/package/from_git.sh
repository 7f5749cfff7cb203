#!/usr/bin/env bash
# Builds the starter project against a git URL, by CMake and by Bazel.
# shellcheck source=tests/package/starter.sh
source "$(dirname "${BASH_SOURCE[0]}")/starter.sh"

# The working tree as it is, committed or not.
git init --quiet --bare "$work/lacuna.git"
in_copy=(git --git-dir "$work/lacuna.git" --work-tree . -c user.name=check -c user.email=check@localhost)
"${in_copy[@]}" add --all
"${in_copy[@]}" commit --quiet --message 'A snapshot'
commit=$("${in_copy[@]}" rev-parse HEAD)
sed -i "s|LACUNA_GIT_URL|file://$work/lacuna.git|; s|LACUNA_COMMIT|$commit|" "$work/starter/WORKSPACE"
cd "$work/starter" || exit

# With this checkout's options, the compiled files come from the cache.
outside cmake -S . -B fetched -G Ninja "-DLACUNA_GIT_URL=file://$work/lacuna.git" "-DLACUNA_COMMIT=$commit" \
  "-DLACUNA_BAZEL_OPTIONS=$(IFS=';' && echo "$*")" >/dev/null
outside cmake --build fetched >/dev/null
expect_training fetched/starter

# Without optimisation, and for one instruction set, the library compiles in half the time.
JAVA_HOME=$libraries/lib/jvm outside "$libraries/bin/bazel-real" --batch "--output_user_root=$libraries/share/bazel" \
  "--output_base=$work/output" build --noshow_progress --copt=-O0 --copt=-DHWY_COMPILE_ONLY_STATIC --spawn_strategy=local //:starter
expect_training bazel-bin/starter
