#pragma once

#include "lacuna/sparse/tensors.h"

namespace lacuna {

/// Over the entries of each row; a stored zero takes part. A row that is all -inf gives zeros and a zero gradient.
/// `dim` must be the last: transpose first to normalise columns.
CsrTensor softmax(const CsrArg& x, int dim = -1);
BlockSparseTensor softmax(const BlockSparseArg& x, int dim = -1);

}  // namespace lacuna
