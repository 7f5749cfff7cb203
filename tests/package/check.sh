#!/usr/bin/env bash
# Uses Lacuna from outside: the manual's programs and the starter project against an installed package that has been
# moved, and the starter project against a git URL, by CMake and by Bazel.
# The builds cannot see this checkout, where the system allows that.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
checkout=$PWD libraries=$(tools/environment.sh build)
PATH=$PATH:$(tools/environment.sh lint)/bin
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT

"$(tools/environment.sh lint)/bin/python" tools/reference.py --check
./bazelw run "$@" //:install -- --archive "$work/an archive.tar"
mkdir "$work/moved"
tar -xf "$work/an archive.tar" -C "$work/moved" --strip-components 1
tests/package/guest.sh "$work/moved"
./bazelw run "$@" //distributed:install -- "$work/moved"
"$(tools/environment.sh lint)/bin/python" tests/package/manual.py "$work/moved" "$libraries"
tests/package/released.sh "$work/moved"

# The working tree as it is, committed or not.
git init --quiet --bare "$work/lacuna.git"
in_copy=(git --git-dir "$work/lacuna.git" --work-tree . -c user.name=check -c user.email=check@localhost)
"${in_copy[@]}" add --all
"${in_copy[@]}" commit --quiet --message 'A snapshot'
commit=$("${in_copy[@]}" rev-parse HEAD)
cp -r examples/starter "$work"
sed -i "s|LACUNA_GIT_URL|file://$work/lacuna.git|; s|LACUNA_COMMIT|$commit|" "$work/starter/WORKSPACE"
cd "$work/starter"

outside() { "$@"; }
if unshare --map-root-user --mount mount -t tmpfs none "$checkout" 2>/dev/null; then
  # shellcheck disable=SC2016
  outside() { unshare --map-root-user --mount sh -c 'mount -t tmpfs none "$0" && exec "$@"' "$checkout" "$@"; }
else
  echo "The checkout cannot be hidden here, so only the programs are searched for its path."
fi

expect_training() {
  outside "$1" | tee log
  awk 'END { exit !($4 > 0 && $4 < 0.1) }' log
  if ldd "$1" | grep -F "$checkout"; then return 1; fi
}

outside cmake -S . -B build -G Ninja -DCMAKE_PREFIX_PATH="$work/moved" >/dev/null
outside cmake --build build >/dev/null
PKG_CONFIG_PATH=$work/moved/lib/pkgconfig CXXFLAGS='-Wall -Wextra -Werror' outside make --silent
expect_training build/starter
expect_training ./starter

# With this checkout's options, the compiled files come from the cache.
outside cmake -S . -B fetched -G Ninja "-DLACUNA_GIT_URL=file://$work/lacuna.git" "-DLACUNA_COMMIT=$commit" \
  "-DLACUNA_BAZEL_OPTIONS=$(IFS=';' && echo "$*")" >/dev/null
outside cmake --build fetched >/dev/null
expect_training fetched/starter

# Without optimisation, and for one instruction set, the library compiles in half the time.
JAVA_HOME=$libraries/lib/jvm outside "$libraries/bin/bazel-real" --batch "--output_user_root=$libraries/share/bazel" \
  "--output_base=$work/output" build --noshow_progress --copt=-O0 --copt=-DHWY_COMPILE_ONLY_STATIC --spawn_strategy=local //:starter
expect_training bazel-bin/starter
