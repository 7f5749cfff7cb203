#!/usr/bin/env bash
# Usage: tools/environment.sh build|lint|mpi|sentencepiece
# Prints the folder of the conda-forge environment that tools/<name>-packages.txt pins, creating it on first use.
set -euo pipefail

packages="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)/$1-packages.txt"
cache=${LACUNA_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lacuna}
prefix="$cache/$1-$(cksum <"$packages" | cut -d ' ' -f 1)"

download_micromamba() {
  local platform=linux-64
  [[ $(uname -m) == aarch64 ]] && platform=linux-aarch64
  curl -fsSL -o "$cache/micromamba.part" \
    "https://github.com/mamba-org/micromamba-releases/releases/download/2.3.3-0/micromamba-$platform" 2>/dev/null &&
    chmod +x "$cache/micromamba.part" && mv "$cache/micromamba.part" "$cache/micromamba"
}

find_installer() {
  command -v micromamba || command -v mamba || command -v conda ||
    { { [[ -x $cache/micromamba ]] || download_micromamba; } && echo "$cache/micromamba"; }
}

if [[ ! -e $prefix/.complete ]]; then
  mkdir -p "$cache"
  # Two first builds at once must not both write the environment.
  exec 9>"$cache/lock"
  flock 9
fi
if [[ ! -e $prefix/.complete ]]; then
  if ! installer=$(find_installer); then
    echo "Lacuna needs micromamba, mamba or conda on PATH, and could not download micromamba: install one of them." >&2
    exit 1
  fi
  echo "Creating the $1 environment in $prefix (first use only)" >&2
  rm -rf "$prefix"
  if ! log=$("$installer" create --yes --prefix "$prefix" --override-channels --channel conda-forge --file "$packages" 2>&1); then
    echo "$log" >&2
    exit 1
  fi
  touch "$prefix/.complete"
fi
echo "$prefix"
