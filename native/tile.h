// A small product whose sums stay in registers, for the type `real`. BLAS would first copy its operands, which
// takes as long as the product where one of them is narrow.

#ifndef TILE_ROWS
#ifdef __AVX512F__
#pragma GCC target("prefer-vector-width=512")
#define VECTOR_BYTES 64
#define TILE_ROWS 12
#else
#define VECTOR_BYTES 32
#define TILE_ROWS 6
#endif
#define LANES (VECTOR_BYTES / (int)sizeof(real))
#define TILE_COLUMNS (2 * LANES)
#define ROUNDED_UP(count, step) (((count) + (step) - 1) / (step) * (step))
#endif

typedef real NAMED(vector) __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));

// product[r][c] = the sum over k of left[r * row_step + k * inner_step] * right[k * right_step + c].
// Meanwhile `inner` lines of the cache are fetched, from `next` on.
static inline __attribute__((always_inline)) void NAMED(tile_product)(
    const real *left, int64_t row_step, int64_t inner_step, const real *right, int64_t right_step, int64_t inner,
    real *product, int64_t product_step, const char *next) {
  NAMED(vector) sums[TILE_ROWS][2] = {0};
  for (int64_t k = 0; k < inner; k++) {
    const NAMED(vector) *factors = (const NAMED(vector) *)(right + k * right_step);
    __builtin_prefetch(next + 64 * k, 0, 2);
#pragma GCC unroll 12
    for (int row = 0; row < TILE_ROWS; row++) {
      real value = left[row * row_step + k * inner_step];
      sums[row][0] += value * factors[0];
      sums[row][1] += value * factors[1];
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < TILE_ROWS; row++) {
    NAMED(vector) *target = (NAMED(vector) *)(product + row * product_step);
    target[0] = sums[row][0], target[1] = sums[row][1];
  }
}
