// Each size of tile has a file, so that they compile side by side.
#include "cuda/products/wide_kernel.cuh"

template void wide::launch_tiles<wide::short_tiles>(device *, const work_with_trays &, int);
