#!/usr/bin/env bash
# Uses Lacuna from outside: the manual's programs and the starter project against an installed package that has been moved.
# shellcheck source=tests/package/starter.sh
source "$(dirname "${BASH_SOURCE[0]}")/starter.sh"

"$(tools/environment.sh lint)/bin/python" tools/reference.py --check
./bazelw run "$@" //:install -- --archive "$work/an archive.tar"
mkdir "$work/moved"
tar -xf "$work/an archive.tar" -C "$work/moved" --strip-components 1
tests/package/guest.sh "$work/moved"
./bazelw run "$@" //distributed:install -- "$work/moved"
"$(tools/environment.sh lint)/bin/python" tests/package/manual.py "$work/moved" "$libraries"
tests/package/released.sh "$work/moved"

cd "$work/starter" || exit
outside cmake -S . -B build -G Ninja -DCMAKE_PREFIX_PATH="$work/moved" >/dev/null
outside cmake --build build >/dev/null
PKG_CONFIG_PATH=$work/moved/lib/pkgconfig CXXFLAGS='-Wall -Wextra -Werror' outside make --silent
expect_training build/starter
expect_training ./starter
