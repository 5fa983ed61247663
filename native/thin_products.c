// Products with a thin matrix on the CPU. BLAS first copies the tall operand, and SciPy loops over each
// row of the thin one; here a row of the result stays in registers. kernels/thin_products.py calls them.
//
// The thin matrix's rows are padded to `groups` vectors of 32 bytes, from 1 to 4. The file includes itself
// once for each type of number.

#ifndef real
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define CHUNK_ROWS 1024
// Less work is done before a second thread has been given a core, which the JVM may hold.
#define SHARED_VALUES (1 << 22)
// With a constant number of groups, the compiler keeps the sums in registers.
#define WITH_GROUPS(function, ...)              \
  switch (groups) {                             \
    case 1: function(__VA_ARGS__, 1); break;    \
    case 2: function(__VA_ARGS__, 2); break;    \
    case 3: function(__VA_ARGS__, 3); break;    \
    default: function(__VA_ARGS__, 4);          \
  }

#define SOURCE "thin_products.c"
#include "both_types.h"

#else
#define lanes NAMED(lanes)
typedef real NAMED(lanes) __attribute__((vector_size(32), aligned(sizeof(real))));

// Several rows at once, since each sum waits for its last addition.
INLINE void NAMED(dense_block)(const real *tall, const lanes *thin, lanes *product, int64_t inner, int rows,
                               int groups) {
  lanes sums[8] = {0};
  for (int64_t k = 0; k < inner; k++) {
    __builtin_prefetch(tall + rows * (2 * inner + k));
    for (int row = 0; row < rows; row++)
      for (int g = 0; g < groups; g++) sums[row * groups + g] += tall[row * inner + k] * thin[k * groups + g];
  }
  for (int sum = 0; sum < rows * groups; sum++) product[sum] = sums[sum];
}

INLINE void NAMED(dense_rows)(const real *tall, const lanes *thin, lanes *product, int64_t rows, int64_t inner,
                              int groups) {
  int64_t row = 0;
  for (; row + 8 / groups <= rows; row += 8 / groups)
    NAMED(dense_block)(tall + row * inner, thin, product + row * groups, inner, 8 / groups, groups);
  for (; row < rows; row++) NAMED(dense_block)(tall + row * inner, thin, product + row * groups, inner, 1, groups);
}

int NAMED(dense)(const real *tall, const lanes *thin, lanes *product, int64_t rows, int64_t inner,
                 int64_t groups, int64_t threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (rows * inner >= SHARED_VALUES)
  for (int64_t row = 0; row < rows; row += CHUNK_ROWS) {
    int64_t count = rows - row < CHUNK_ROWS ? rows - row : CHUNK_ROWS;
    WITH_GROUPS(NAMED(dense_rows), tall + row * inner, thin, product + row * groups, count, inner)
  }
  return 0;
}

INLINE void NAMED(gather)(const int32_t *offsets, const int32_t *indices, const real *values, const lanes *thin,
                          lanes *product, int64_t rows, int groups) {
  for (int64_t row = 0; row < rows; row++) {
    lanes sums[4] = {0};
    for (int64_t entry = offsets[row]; entry < offsets[row + 1]; entry++)
      for (int g = 0; g < groups; g++) sums[g] += values[entry] * thin[(int64_t)indices[entry] * groups + g];
    for (int g = 0; g < groups; g++) product[row * groups + g] = sums[g];
  }
}

INLINE void NAMED(scatter)(const int32_t *offsets, const int32_t *indices, const real *values, const lanes *thin,
                           lanes *product, int64_t rows, int groups) {
  for (int64_t row = 0; row < rows; row++) {
    lanes factors[4];
    for (int g = 0; g < groups; g++) factors[g] = thin[row * groups + g];
    for (int64_t entry = offsets[row], stop = offsets[row + 1]; entry < stop; entry++) {
      real value = values[entry];
      lanes *target = product + (int64_t)indices[entry] * groups;
      for (int g = 0; g < groups; g++) target[g] += value * factors[g];
    }
  }
}

// Callers spread sparse tiles over the cores themselves. A transposed product is added to `product`.
int NAMED(sparse)(const int32_t *offsets, const int32_t *indices, const real *values, const lanes *thin,
                  lanes *product, int64_t rows, int64_t groups, int64_t transposed, int64_t threads) {
  if (transposed) {
    WITH_GROUPS(NAMED(scatter), offsets, indices, values, thin, product, rows)
  } else {
    WITH_GROUPS(NAMED(gather), offsets, indices, values, thin, product, rows)
  }
  return 0;
}

#undef lanes
#endif
