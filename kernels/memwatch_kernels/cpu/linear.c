/* Computes y = x @ w.T + bias, for float32 x and y, and 16-bit w in PyTorch's plain row-major layout.

   With few rows of x the work is memory-bound, so dot products are taken straight from w. With many it is
   compute-bound: x is transposed into panels, and each weight is broadcast against a panel's column.
   Either way it is x that gets rearranged, so the weights need no packed copy. */
#include <omp.h>
#include <stdlib.h>

#include "team.h"

#define PANEL (2 * LANES)          /* The rows of x in a panel. */
#define TILE (LANES == 16 ? 12 : 6) /* The rows of w in a tile. 2 * TILE sums fill the registers. */
#define DOT_W (TILE / 2)
#define DOT_X 4
#define TILES_A_TASK 8
#define BLOCK_BYTES (1 << 19) /* The size of the panels that every tile reads, which should stay in cache. */

typedef struct {
    const float *x;
    const uint16_t *w;
    float *y;
    i64 n, k;
} Problem;

/* Takes the dot products of `ws` rows of w, from row n, with `xs` rows of x, from row m. */
INLINE void dot(Problem p, i64 m, i64 n, const int xs, const int ws, const int type) {
    vec acc[DOT_W][DOT_X] = {0};
    const uint16_t *w = p.w + n * p.k;
    const float *x = p.x + m * p.k;
    const char *ahead = (const char *)(w + DOT_W * p.k);
    for (i64 k = 0; k < p.k; k += LANES, ahead += DOT_W * LANES * 2) {
        UNROLL for (int b = 0; b < DOT_W * LANES * 2; b += 64) __builtin_prefetch(ahead + b);
        vec weights[DOT_W];
        UNROLL for (int j = 0; j < ws; j++) weights[j] = load(w, j * p.k + k, type);
        UNROLL for (int i = 0; i < xs; i++) {
            vec row = AT(x + i * p.k + k);
            UNROLL for (int j = 0; j < ws; j++) acc[j][i] += weights[j] * row;
        }
    }
    UNROLL for (int j = 0; j < ws; j++) {
        __m128 sums = sum_each(acc[j]);
        UNROLL for (int i = 0; i < xs; i++) p.y[(m + i) * p.n + n + j] = sums[i];
    }
}

INLINE void dot_rows(Problem p, i64 m, i64 m_end, i64 n, const int ws, const int type) {
    for (; m + DOT_X <= m_end; m += DOT_X) dot(p, m, n, DOT_X, ws, type);
    if (m_end - m == 3) dot(p, m, n, 3, ws, type);
    if (m_end - m == 2) dot(p, m, n, 2, ws, type);
    if (m_end - m == 1) dot(p, m, n, 1, ws, type);
}

/* Multiplies one panel [k][PANEL] by a float32 tile of w [k / LANES][TILE][LANES]. */
static void sweep(Problem p, const float *panel, const float *tile, const char *next, i64 m, i64 xs, i64 n, i64 ws) {
    vec acc[TILE][2] = {0};
    for (i64 k = 0; k < p.k; k += LANES, tile += TILE * LANES, next += TILE * LANES * 2) {
        UNROLL for (int b = 0; b < TILE * LANES * 2; b += 64) __builtin_prefetch(next + b, 0, 2);
        _Pragma("GCC unroll 2") for (int lane = 0; lane < LANES; lane++, panel += PANEL) {
            vec low = AT(panel), high = AT(panel + LANES);
            UNROLL for (int j = 0; j < TILE; j++) {
                vec weight = splat(tile[j * LANES + lane]);
                acc[j][0] += weight * low;
                acc[j][1] += weight * high;
            }
        }
    }
    float sums[TILE][PANEL];
    UNROLL for (int j = 0; j < TILE; j++) AT(sums[j]) = acc[j][0], AT(sums[j] + LANES) = acc[j][1];
    for (i64 i = 0; i < xs; i++) {
        float *y = p.y + (m + i) * p.n + n;
        if (ws == TILE) UNROLL for (int j = 0; j < TILE; j++) y[j] = sums[j][i];
        else for (i64 j = 0; j < ws; j++) y[j] = sums[j][i];
    }
}

/* Computes one tile of outputs: from panels for rows [m, m_dot) of x, and by dot products for [m_dot, m_end). */
INLINE void tile_of(Problem p, const float *panels, float *tile, i64 m, i64 m_dot, i64 m_end, i64 n, const int type) {
    i64 ws = MIN(TILE, p.n - n);
    if (m < m_dot) {
        for (i64 j = 0; j < TILE; j++) {
            const uint16_t *row = p.w + (n + MIN(j, ws - 1)) * p.k;
            for (i64 k = 0; k < p.k; k += LANES) AT(tile + k * TILE + j * LANES) = load(row, k, type);
        }
        const char *next = (const char *)(p.w + (n + TILE) * p.k);
        for (i64 i = m; i < m_dot; i += PANEL)
            sweep(p, panels + (i - m) * p.k, tile, next, i, MIN(PANEL, m_dot - i), n, ws);
    }
    i64 j = 0;
    for (; j + DOT_W <= ws; j += DOT_W) dot_rows(p, m_dot, m_end, n + j, DOT_W, type);
    for (; j < ws; j++) dot_rows(p, m_dot, m_end, n + j, 1, type);
}

static void transpose(const float *x, i64 rows, i64 k, i64 from, i64 to, float *panel) {
    for (i64 i = 0; i < PANEL; i++)
        for (i64 c = from; c < to; c++) panel[c * PANEL + i] = i < rows ? x[i * k + c] : 0;
}

/* These return how many of m rows go through panels, and how many rows are transposed at a time. */
INLINE i64 panel_rows(i64 m) { return m % PANEL <= PANEL * 3 / 4 ? m - m % PANEL : m; }
INLINE i64 block_rows(i64 k) { return MAX(4, BLOCK_BYTES / (4 * k * PANEL)) * PANEL; }

/* Returns the size of linear_team's scratch buffer, which is enough for any smaller k too. */
i64 linear_scratch_floats(i64 m, i64 k, int threads) {
    i64 rows = (panel_rows(m) + PANEL - 1) / PANEL * PANEL;
    return rows ? threads * TILE * k + MIN(rows * k, MAX(BLOCK_BYTES / 4, 4 * PANEL * k)) : 0;
}

/* k must be a multiple of 16. */
void linear_team(const float *x, Weight w, Weight bias, float *y, i64 m, i64 n, i64 k, float *scratch) {
    Problem p = {x, w.at, y, n, k};
    float *tile = scratch + omp_get_thread_num() * TILE * k, *panels = scratch + omp_get_num_threads() * TILE * k;
    for (i64 first = 0; first < m; first += block_rows(k)) {
        i64 end = MIN(m, first + block_rows(k)), dot_from = MIN(end, MAX(first, panel_rows(m)));
        if (first < dot_from) {
#pragma omp for collapse(2)
            for (i64 i = first; i < dot_from; i += PANEL)
                for (i64 c = 0; c < k; c += 16)
                    transpose(x + i * k, dot_from - i, k, c, c + 16, panels + (i - first) * k);
        }
        /* A guided schedule gives long runs of rows first, for the prefetcher, then short ones to balance threads. */
#pragma omp for schedule(guided, TILES_A_TASK)
        for (i64 j = 0; j < n; j += TILE) {
            if (w.type == BF16) tile_of(p, panels, tile, first, dot_from, end, j, BF16);
            else tile_of(p, panels, tile, first, dot_from, end, j, F16);
            for (i64 c = j; bias.at && c < MIN(n, j + TILE); c++)
                for (i64 i = first; i < end; i++) y[i * n + c] += load_one(bias.at, c, bias.type);
        }
    }
}

/* Returns 1 if there is no memory for the panels. */
EXPORT int linear(const float *x, const void *w, int type, const void *bias, int bias_type, float *y, i64 m, i64 n,
                  i64 k, int threads) {
    float *scratch = malloc(4 * linear_scratch_floats(m, k, threads) + 64);
    if (!scratch) return 1;
#pragma omp parallel num_threads(threads)
    linear_team(x, (Weight){w, type}, (Weight){bias, bias_type}, y, m, n, k, aligned(scratch));
    free(scratch);
    return 0;
}
