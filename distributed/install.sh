#!/usr/bin/env bash
# Usage: ./bazelw run //distributed:install -- DIR
# Adds the distributed library to the package that //:install has written there. MPI and NCCL are not copied.
set -euo pipefail

if [[ $# != 1 || $1 == -* ]]; then
  echo "Usage: ./bazelw run //distributed:install -- DIR" >&2
  exit 2
fi
prefix=$(cd "$BUILD_WORKING_DIRECTORY" && realpath -m -- "$1")
if [[ ! -e $prefix/lib/liblacuna.so ]]; then
  echo "Lacuna is not in $prefix: first run ./bazelw run //:install -- $1" >&2
  exit 1
fi

cd distributed
install -D -m 644 -t "$prefix/include/lacuna/distributed" ./*.h
install -D -m 755 -t "$prefix/lib" liblacuna_distributed.so
install -D -m 644 -t "$prefix/lib/cmake/LacunaDistributed" package/LacunaDistributedConfig.cmake
install -D -m 644 -t "$prefix/lib/pkgconfig" package/lacuna-distributed.pc
sed -i "s/^Version: .*/$(grep '^Version: ' "$prefix/lib/pkgconfig/lacuna.pc")/" "$prefix/lib/pkgconfig/lacuna-distributed.pc"
echo "Installed Lacuna's distributed library in $prefix"
