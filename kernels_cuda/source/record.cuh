// 32 activations, quantized for dp4a. The sums are of the rounded values, so that a format's offset cancels exactly
// what it added to the codes.
constexpr int SLICE = 32;

struct __align__(16) Record {
    int codes[SLICE / 4];
    float scale, half_sums[2], sum;
};
