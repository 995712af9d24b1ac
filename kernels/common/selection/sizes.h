// The sizes that the selection and its launcher share.
#pragma once
#include "common/base.h"

namespace selection {

constexpr int THREADS = 512, PER_THREAD = 16, BLOCKS_PER_SM = 2;
constexpr int TILE = THREADS * PER_THREAD;  // the items that a block holds in registers

}  // namespace selection
