#!/usr/bin/env bash
set -euo pipefail
source tests/distributed/launch.sh

ranks 1 "$1"
