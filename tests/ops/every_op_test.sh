#!/usr/bin/env bash
# Fails if a public op that can pass a gradient is missing from the table of cases, or a dense op from the special values.
set -euo pipefail

constants='all any argmax argmin detach eq ne isfinite isnan alibi_slopes degrees grid_distances grid_gaussian'
declared_in() { sed -nE 's/^(Tensor|AttentionResult|CsrTensor|BlockSparseTensor|TopK|Unique|Coo|std::vector<[A-Za-z]+>) ([a-z0-9_]+)\(.*/\2/p' "$@" | sort -u; }
ops=$(declared_in ops/*.h sparse/*.h)
(($(wc -w <<<"$ops") > 90)) || { echo "the headers were not read: $ops" && exit 1; }

status=0
for op in $ops; do
  [[ " $constants " == *" $op "* ]] && continue
  if ! grep -qE "(^|[^\"[:alnum:]_])${op}([(,)]| :)" tests/*/*_cases_test.cc; then
    echo "$op has no case in tests/*/*_cases_test.cc"
    status=1
  fi
done
takes_no_special_values='floor_divide multinomial one_hot randperm remainder'
for op in $(declared_in ops/*.h); do
  [[ " $takes_no_special_values " == *" $op "* ]] && continue
  if ! grep -qE "(^|[^[:alnum:]_:])${op}\(" tests/ops/special_values_test.cc; then
    echo "$op has no case in tests/ops/special_values_test.cc"
    status=1
  fi
done
exit $status
