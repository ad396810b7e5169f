// Small float32 matrix products, for which a call of torch's library takes longer than the arithmetic.
#if defined(__AVX512F__)
#define LANES 16
#define EACH(f, s) f(s, 0), f(s, 1), f(s, 2), f(s, 3), f(s, 4), f(s, 5), f(s, 6), f(s, 7), \
                   f(s, 8), f(s, 9), f(s, 10), f(s, 11), f(s, 12), f(s, 13), f(s, 14), f(s, 15)
#elif defined(__AVX__)
#define LANES 8
#define EACH(f, s) f(s, 0), f(s, 1), f(s, 2), f(s, 3), f(s, 4), f(s, 5), f(s, 6), f(s, 7)
#else
#define LANES 4
#define EACH(f, s) f(s, 0), f(s, 1), f(s, 2), f(s, 3)
#endif

// The lanes of half `s` of two vectors, taken in turn from each.
#define LANE(s, n) (s * LANES / 2 + n / 2 + n % 2 * LANES)
#ifdef __clang__
#define INTERLEAVE(a, b, s) __builtin_shufflevector(a, b, EACH(LANE, s))
#else
#define INTERLEAVE(a, b, s) __builtin_shuffle(a, b, Lanes{EACH(LANE, s)})
#endif
#define UNROLLED _Pragma("GCC unroll 16")

namespace {

typedef long long i64;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int Lanes __attribute__((vector_size(4 * LANES)));

constexpr int WIDTH = 2 * LANES;  // the columns of a panel
constexpr int ROWS = LANES == 16 ? 8 : 4;  // the rows of a tile, whose sums have to fit in registers
constexpr int MAX_DEPTH = 512;  // the longest inner dimension, for which a panel has to fit on the stack
// The terms of a sum are added in blocks of this many. One long chain would be less accurate than a library that keeps
// a partial sum in each lane.
constexpr int BLOCK = 16;

struct Strides {
    i64 batch, row, column;
};

// The fields of a `Product` in Python, and then the tensors.
struct Arguments {
    i64 batches, rows, columns, depth;
    Strides a, b;
    i64 has_bias, bias_row;
    const float *left, *right;
    float* out;
    const float* bias;  // absent unless `has_bias`
};

inline Vector load(const float* from) { return *reinterpret_cast<const Vector*>(from); }
inline void store(float* to, Vector value) { *reinterpret_cast<Vector*>(to) = value; }

// Copies fewer than 2 * N elements in pieces of N, N / 2 and so on, and adds those of `added` unless it is null.
template <int N>
inline void copy_few(float* to, const float* from, const float* added, i64 count) {
    typedef float Piece __attribute__((vector_size(4 * N), aligned(4)));
    if (count & N) {
        const i64 done = count & ~(2 * N - 1);
        Piece piece = *reinterpret_cast<const Piece*>(from + done);
        if (added) piece += *reinterpret_cast<const Piece*>(added + done);
        *reinterpret_cast<Piece*>(to + done) = piece;
    }
    if constexpr (N > 1) copy_few<N / 2>(to, from, added, count);
}

// Transposes a square of LANES rows into a panel.
inline void transpose(const float* from, i64 stride, float* to) {
    Vector rows[LANES], mixed[LANES];
    UNROLLED for (int n = 0; n < LANES; ++n) rows[n] = load(from + n * stride);
    UNROLLED for (int step = 1; step < LANES; step *= 2) {
        UNROLLED for (int n = 0; n < LANES / 2; ++n) {
            mixed[2 * n] = INTERLEAVE(rows[n], rows[n + LANES / 2], 0);
            mixed[2 * n + 1] = INTERLEAVE(rows[n], rows[n + LANES / 2], 1);
        }
        UNROLLED for (int n = 0; n < LANES; ++n) rows[n] = mixed[n];
    }
    UNROLLED for (int n = 0; n < LANES; ++n) store(to + n * WIDTH, rows[n]);
}

// Copies some columns of the right matrix to a panel with contiguous rows, and fills the rest of it with zeros.
void pack(const float* from, Strides b, i64 depth, i64 columns, float* panel) {
    for (i64 first = 0; first < WIDTH; first += LANES) {
        const i64 count = columns - first < LANES ? columns - first : LANES;
        i64 k = 0;
        if (count == LANES && b.row == 1)
            for (; k + LANES <= depth; k += LANES)
                transpose(from + first * b.column + k, b.column, panel + k * WIDTH + first);
        for (; k < depth; ++k) {
            float* const to = panel + k * WIDTH + first;
            store(to, Vector{});
            if (count > 0 && b.column == 1)
                copy_few<LANES>(to, from + k * b.row + first, nullptr, count);
            else
                for (i64 n = 0; n < count; ++n) to[n] = from[k * b.row + (first + n) * b.column];
        }
    }
}

// Computes the first `columns` columns of a tile of R rows. `step` is the distance between the rows of the panel.
template <int R>
void tile(const Arguments& p, const float* left, const float* panel, i64 step, const float* bias, float* out,
          i64 columns) {
    const i64 depth = p.depth, row = p.a.row, column = p.a.column;
    Vector totals[R][2], sums[R][2];
    UNROLLED for (int m = 0; m < R; ++m) totals[m][0] = totals[m][1] = Vector{};
    for (i64 first = 0; first < depth; first += BLOCK) {
        UNROLLED for (int m = 0; m < R; ++m) sums[m][0] = sums[m][1] = Vector{};
        for (i64 k = first, end = first + BLOCK < depth ? first + BLOCK : depth; k < end; ++k) {
            const Vector low = load(panel + k * step), high = load(panel + k * step + LANES);
            UNROLLED for (int m = 0; m < R; ++m) {
                const float factor = left[m * row + k * column];
                sums[m][0] += factor * low;
                sums[m][1] += factor * high;
            }
        }
        UNROLLED for (int m = 0; m < R; ++m) totals[m][0] += sums[m][0], totals[m][1] += sums[m][1];
    }
    const i64 out_row = p.columns, bias_row = p.bias_row;
    if (columns == WIDTH) {
        UNROLLED for (int m = 0; m < R; ++m) UNROLLED for (int half = 0; half < 2; ++half) {
            if (bias) totals[m][half] += load(bias + m * bias_row + half * LANES);
            store(out + m * out_row + half * LANES, totals[m][half]);
        }
        return;
    }
    for (int m = 0; m < R; ++m) {
        const float* const total = reinterpret_cast<const float*>(totals[m]);
        copy_few<LANES>(out + m * out_row, total, bias ? bias + m * bias_row : nullptr, columns);
    }
}

// Computes the rows from `m` on, in tiles of R rows and then in smaller ones.
template <int R>
void tiles(const Arguments& p, i64 m, const float* left, const float* panel, i64 step, const float* bias, float* out,
           i64 columns) {
    for (; m + R <= p.rows; m += R)
        tile<R>(p, left + m * p.a.row, panel, step, bias ? bias + m * p.bias_row : nullptr,
                out + m * p.columns, columns);
    if constexpr (R > 1) tiles<R / 2>(p, m, left, panel, step, bias, out, columns);
}

}  // namespace

extern "C" int lanes() { return LANES; }
extern "C" int max_depth() { return MAX_DEPTH; }

extern "C" int multiply(int, const void* arguments) {
    const Arguments& p = *static_cast<const Arguments*>(arguments);
    alignas(64) float panel[MAX_DEPTH * WIDTH];
    for (i64 batch = 0; batch < p.batches; ++batch) {
        for (i64 n = 0; n < p.columns; n += WIDTH) {
            const i64 columns = p.columns - n < WIDTH ? p.columns - n : WIDTH;
            const float* const right = p.right + batch * p.b.batch + n * p.b.column;
            const bool in_place = columns == WIDTH && p.b.column == 1;
            if (!in_place) pack(right, p.b, p.depth, columns, panel);
            tiles<ROWS>(p, 0, p.left + batch * p.a.batch, in_place ? right : panel, in_place ? p.b.row : WIDTH,
                        p.has_bias ? p.bias + n : nullptr, p.out + batch * p.rows * p.columns + n, columns);
        }
    }
    return 0;
}
