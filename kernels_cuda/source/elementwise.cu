// Each value by itself, over operands with any strides. One thread to a value of the result.
//
// An Axes starts with the last axis. After the eighth come an operand's offset, or the values in one leading entry.
// Defined by the launcher: the types SOURCE and TARGET, and FUNCTION, which names one in functions.cuh.
#include "common.cuh"
#include "functions.cuh"

constexpr int MAX_AXES = 8;

struct Axes {
    long long of[MAX_AXES], last;
};

extern "C" __global__ void elementwise(
    TARGET* output, const SOURCE* x, const SOURCE* y, const int* length, int axes, Axes sizes, Axes output_strides,
    Axes x_strides, Axes y_strides, float first, float second) {
    unsigned long long rest = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (rest >= *length * sizes.last) return;
    long long output_at = output_strides.last, x_at = x_strides.last, y_at = y_strides.last;
#pragma unroll
    for (int axis = 0; axis < MAX_AXES; axis++) {
        const bool is_first = axis == axes - 1;  // dense operands have only this one, and so divide nothing
        const long long outer = is_first ? 0 : rest / sizes.of[axis], index = rest - outer * sizes.of[axis];
        output_at += index * output_strides.of[axis];
        x_at += index * x_strides.of[axis];
        y_at += index * y_strides.of[axis];
        if (is_first) break;
        rest = outer;
    }
    narrow(output[output_at], op::FUNCTION(widen(x[x_at]), widen(y[y_at]), first, second));
}
