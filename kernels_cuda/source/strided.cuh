// The operands of a fused element-wise chain, with any strides. The chain's text calls the ops of functions.cuh on
// `x(0)`, `x(1)` and so on, with `numbers`. Defined by the launcher: the types SOURCE and TARGET, and how many OPERANDS
// there are.
#include "functions.cuh"

constexpr int MAX_AXES = 8;

// It starts with the last axis. After the eighth comes an operand's offset, or the values in one leading entry.
struct Axes {
    long long of[MAX_AXES], last;
};

template <class Value> struct Cursor {
    Value* at;
    const Axes& strides;

    __device__ Value& operator[](long long column) const { return at[strides.last + column * strides.of[0]]; }
};

struct Cursors {
    Cursor<TARGET> output;
    Cursor<const SOURCE> operands[4];

    // From the start to the result's value of this number, counted as if it were dense.
    __device__ __forceinline__ void seek(unsigned long long rest, int axes, const Axes& sizes) {
#pragma unroll
        for (int axis = 0; axis < MAX_AXES; axis++) {
            const bool is_first = axis == axes - 1;  // dense operands have only this one, and so divide nothing
            const long long outer = is_first ? 0 : rest / sizes.of[axis], index = rest - outer * sizes.of[axis];
            output.at += index * output.strides.of[axis];
#pragma unroll
            for (int at = 0; at < OPERANDS; at++) operands[at].at += index * operands[at].strides.of[axis];
            if (is_first) break;
            rest = outer;
        }
    }
};
