#!/usr/bin/env bash
# Runs the unit tests on 1 to 4 ranks.
set -euo pipefail
source tests/distributed/launch.sh

for count in 1 2 3 4; do ranks "$count" "$1"; done
