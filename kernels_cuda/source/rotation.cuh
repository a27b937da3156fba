// The RoPE rotation of one head of one token.
struct Rotation {
    const float* table;  // the token's cosines, then its sines, as rope_table made them
    int pairs;
    bool is_neox;

    __device__ int first_of(int pair) const { return is_neox ? pair : 2 * pair; }
    __device__ int second_of(int pair) const { return is_neox ? pair + pairs : 2 * pair + 1; }

    // Columns beyond the pairs stay as they are.
    __device__ float turned(const float* head, int column) const {
        if (column >= 2 * pairs) return head[column];
        const int pair = !is_neox ? column / 2 : column < pairs ? column : column - pairs;
        const float cosine = table[pair], sine = table[pairs + pair];
        const float first = head[first_of(pair)], second = head[second_of(pair)];
        return column == first_of(pair) ? first * cosine - second * sine : first * sine + second * cosine;
    }
};
