# shellcheck shell=bash disable=SC2034
# A copy of the starter project in $work, and ways to build and run it that cannot see this checkout, where the system allows that.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit
checkout=$PWD libraries=$(tools/environment.sh build)
PATH=$PATH:$(tools/environment.sh lint)/bin
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
cp -r examples/starter "$work"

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
