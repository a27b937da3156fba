// cpy, set_rows, and get_rows of a plain tensor. Grid: rows, then runs of columns.
// Defined by the launcher: the types SOURCE and TARGET, and whether the kernel GATHERS or SCATTERS.
#include "common.cuh"

extern "C" __global__ void copy_rows(
    TARGET* target, const SOURCE* source, const int* indexes, const int* length, int width) {
    const int row = blockIdx.x, column = blockIdx.y * blockDim.x + threadIdx.x;
    if (row >= *length || column >= width) return;
    const long long source_row = GATHERS ? indexes[row] : row, target_row = SCATTERS ? indexes[row] : row;
    narrow(target[target_row * width + column], widen(source[source_row * width + column]));
}
