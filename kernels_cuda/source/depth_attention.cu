// Attention of one query over a token's RMS-normalized `x` and `blocks`, with an online softmax. One block to a token.
#include "common.cuh"

extern "C" __global__ void depth_attention(
    float* output, const float* x, const float* blocks, const float* query, const int* length, int inner, int width,
    int count, float epsilon) {
    __shared__ float partial_squares[2][WARP];  // sources take turns, so that one's barriers cover the other's reads
    __shared__ float partial_products[2][WARP];
    const long long row = blockIdx.x;
    await_earlier_kernels();
    if (row >= *length * inner) return;
    output += row * width;

    // Each thread reads back only what it wrote itself.
    float peak = minus_infinity(), total = 0.0f;
    for (int index = 0; index <= count; index++) {
        const float* source = index < count ? blocks + (row * count + index) * width : x + row * width;
        float squares = 0.0f, product = 0.0f;
        for (int column = threadIdx.x; column < width; column += blockDim.x) {
            squares += source[column] * source[column], product += source[column] * query[column];
        }
        const float scale = rsqrtf(reduce_block(squares, Sum(), 0.0f, partial_squares[index % 2]) / width + epsilon);
        const float score = reduce_block(product, Sum(), 0.0f, partial_products[index % 2]) * scale * rsqrtf(width);
        const float new_peak = fmaxf(peak, score), faded = total * expf(peak - new_peak);
        const float weight = expf(score - new_peak);
        peak = new_peak, total = faded + weight;
        const float kept = faded / total, added = weight * scale / total;
        for (int column = threadIdx.x; column < width; column += blockDim.x) {
            output[column] = (index ? output[column] * kept : 0.0f) + source[column] * added;
        }
    }
}
