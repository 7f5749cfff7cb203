#!/usr/bin/env bash
# Shows tools/cuda_serves.sh machines that are made of a mock nvidia-smi and a mock nvcc.
set -euo pipefail
mock=$TEST_TMPDIR/mock
mkdir -p "$mock/bin"
cat >"$mock/bin/nvidia-smi" <<'END'
#!/bin/sh
case ${1:-} in
-L) [ -n "$GPUS" ] && echo "GPU 0: a card" ;;
--query-gpu*) printf '%s\n' $GPUS ;;
*) echo "| NVIDIA-SMI 1.2   Driver Version: 1.2   CUDA Version: $DRIVER   |" ;;
esac
END
cat >"$mock/bin/nvcc" <<'END'
#!/bin/sh
if [ "$1" = --version ]; then
  echo "Cuda compilation tools, release $TOOLKIT, V$TOOLKIT.1"
elif [ -n "$COMPLAINT" ]; then
  echo "host_config.h:1: $COMPLAINT" >&2 && exit 1
fi
END
chmod +x "$mock"/bin/*
export PATH=$mock/bin:$PATH GPUS=9.0 DRIVER=13.0 TOOLKIT=13.0 COMPLAINT=''

expect() {
  local verdict=yes said
  said=$(tools/cuda_serves.sh "${3:-$mock}" 2>&1) || verdict=no
  # shellcheck disable=SC2053
  [[ $verdict == "$1" && $said == $2 && $said != *$'\n'* ]] || { echo "Expected $1 and '$2', not $verdict and '$said'" && exit 1; }
}

expect yes ''
GPUS='7.5 12.0' expect yes ''
TOOLKIT=12.10 DRIVER=12.2 expect yes ''
GPUS='' expect no ''
GPUS=7.5 expect no '*compute capability 7.5*'
TOOLKIT=12.3 expect no '*toolkit is 12.3, and it needs*'
DRIVER=12.8 expect no '*driver is for CUDA 12.8, and the toolkit is 13.0*'
COMPLAINT='error: unsupported GNU version' expect no '*unsupported GNU version*'
expect no '*set CUDA_HOME*' "$mock/nowhere"
