#pragma once

// The simple ops and the helpers in which the other ops, and all their gradient rules, are written.

#include "lacuna/ops/arithmetic.h"
#include "lacuna/ops/compare.h"
#include "lacuna/ops/copies.h"
#include "lacuna/ops/detail/evaluate.h"
#include "lacuna/ops/detail/fusing.h"
#include "lacuna/ops/functions.h"
#include "lacuna/ops/index.h"
#include "lacuna/ops/reduce.h"
#include "lacuna/ops/views.h"
#include "lacuna/ops/where.h"
