/* The operations between the linears, on float32 rows whose length is a multiple of 16. */
#include <math.h>

#include "simd.h"

#define WORTH_THREADS 16384 /* Elements. */

EXPORT void rms_norm(float *x, const float *add, const void *weight, int type, float offset, float *y, i64 rows,
                     i64 size, float eps, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * size > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        i64 at = row * size;
        vec squares = {0};
        for (i64 i = at; i < at + size; i += LANES) {
            if (add) AT(x + i) += AT(add + i);
            squares += AT(x + i) * AT(x + i);
        }
        float scale = 1 / sqrtf(sum(squares) / size + eps);
        for (i64 i = 0; i < size; i += LANES) AT(y + at + i) = AT(x + at + i) * scale * (load(weight, i, type) + offset);
    }
}

/* SiLU is x * sigmoid(x), and GELU's tanh form is x * sigmoid(a cubic of x). */
EXPORT void gate(const float *gate_up, float *y, i64 rows, i64 size, int gelu, int threads) {
#pragma omp parallel for num_threads(threads) if (rows * size > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        const float *gates = gate_up + 2 * row * size;
        for (i64 i = 0; i < size; i += LANES) {
            vec x = AT(gates + i), z = x;
            if (gelu) z *= 1.59576912f + 0.0713548163f * x * x;
            vec e = exp_nonpositive(-vmax(z, -z));
            vec sigmoid = choose(z < splat(0), e, splat(1)) / (1 + e);
            AT(y + row * size + i) = x * sigmoid * AT(gates + size + i);
        }
    }
}

EXPORT void rope(float *x, i64 stride, const float *cos, const float *sin, i64 tokens, i64 heads, i64 half,
                 int threads) {
#pragma omp parallel for num_threads(threads) if (tokens * heads * half > WORTH_THREADS)
    for (i64 token = 0; token < tokens; token++)
        for (i64 head = 0; head < heads; head++) {
            float *first = x + token * stride + head * 2 * half, *second = first + half;
            for (i64 i = 0; i < half; i += LANES) {
                vec c = AT(cos + token * half + i), s = AT(sin + token * half + i);
                vec a = AT(first + i), b = AT(second + i);
                AT(first + i) = a * c - b * s;
                AT(second + i) = b * c + a * s;
            }
        }
}
