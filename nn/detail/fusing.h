#pragma once

#include "lacuna/ops/detail/fusing.h"
