#!/usr/bin/env bash
# Fails if a public op has no row in table.h.
set -euo pipefail

# PyTorch has none of these. Attention's forms and the fused ops have benchmarks and peers of their own.
without_a_peer='alibi_slopes attention_weights attention_with_lse evoformer_attention fuse grid_distances grid_gaussian
  merge_attention quadtree_aggregate quadtree_attention_a quadtree_attention_b quadtree_pyramid quadtree_scores to_blocks'
ops=$(sed -nE 's/^(Tensor|AttentionResult|CsrTensor|BlockSparseTensor|TopK|Unique|Coo|std::vector<[A-Za-z]+>) ([a-z0-9_]+)\(.*/\2/p' \
  ops/*.h sparse/*.h | sort -u)
(($(wc -w <<<"$ops") > 90)) || { echo "the headers were not read: $ops" && exit 1; }

calls=$(sed -E 's/"[^"]*"//g' benchmarks/ops/table.h)
status=0
for op in $ops; do
  grep -qw "$op" <<<"$without_a_peer" || grep -qE "(^|[^[:alnum:]_])$op\(" <<<"$calls" ||
    { echo "$op has no row in benchmarks/ops/table.h" && status=1; }
done
exit $status
