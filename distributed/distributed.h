#pragma once

// Training on several processes. This is a library of its own, which needs MPI: link it beside Lacuna's.

#include "lacuna/distributed/checkpoint.h"
#include "lacuna/distributed/collectives.h"
#include "lacuna/distributed/data_parallel.h"
#include "lacuna/distributed/split_pattern.h"
#include "lacuna/distributed/world.h"
