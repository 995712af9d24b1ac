// The sizes that the selection and its launcher share.
#pragma once
#include "common/base.h"

namespace selection {

// The items that a thread holds in registers. Those of a block are a tile. Fewer leave the compiler room to overlap
// their instructions, which counts where a row has a multiprocessor to itself.
constexpr int PER_THREAD = 32, DIRECT_PER_THREAD = 16;
constexpr int MIN_THREADS = 256, MAX_THREADS = 1024;
constexpr int MIN_TILE = MIN_THREADS * PER_THREAD;  // also the most chunks, and winners, that a block can list

}  // namespace selection
