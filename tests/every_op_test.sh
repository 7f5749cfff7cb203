#!/usr/bin/env bash
# Fails if a public op that can pass a gradient is missing from the table of cases.
set -euo pipefail

constants='all any argmax argmin detach eq ne isfinite isnan alibi_slopes degrees grid_distances grid_gaussian'
ops=$(sed -nE 's/^(Tensor|AttentionResult|CsrTensor|BlockSparseTensor|TopK|Coo|std::vector<[A-Za-z]+>) ([a-z0-9_]+)\(.*/\2/p' ops/*.h sparse/*.h | sort -u)
(($(wc -w <<<"$ops") > 90)) || { echo "the headers were not read: $ops" && exit 1; }

status=0
for op in $ops; do
  [[ " $constants " == *" $op "* ]] && continue
  if ! grep -qE "(^|[^\"[:alnum:]_])${op}([(,)]| :)" tests/*_cases_test.cc; then
    echo "$op has no case in tests/*_cases_test.cc"
    status=1
  fi
done
exit $status
