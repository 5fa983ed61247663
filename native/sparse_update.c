// Sparse Adagrad on the CPU: the twin of sparse_update.cu, in one pass over each touched row.

#include <math.h>
#include <stdint.h>

// Positions with the same id are chained from their first, which adds them up in order. So the result
// does not depend on `threads`. Returns 1, having changed nothing, if an id is not a row of the table.
int apply_adagrad(const int64_t* ids, int32_t* owners, int32_t* next, int64_t count, int64_t rows, int64_t width,
                  float* gradients, float* table, float* squares, float rate, float epsilon, int64_t threads) {
  for (int64_t position = 0; position < count; position++) {
    if (ids[position] < 0 || ids[position] >= rows) return 1;
    owners[ids[position]] = -1;
  }
  for (int64_t position = count - 1; position >= 0; position--) {
    next[position] = owners[ids[position]];
    owners[ids[position]] = (int32_t)position;
  }
#pragma omp parallel for schedule(dynamic, 64) num_threads(threads)
  for (int64_t position = 0; position < count; position++) {
    if (owners[ids[position]] != position) continue;
    float* gradient = gradients + position * width;
    float* row = table + ids[position] * width;
    float* square = squares + ids[position] * width;
    for (int64_t other = next[position]; other >= 0; other = next[other]) {
#pragma omp simd
      for (int64_t column = 0; column < width; column++) gradient[column] += gradients[other * width + column];
    }
#pragma omp simd
    for (int64_t column = 0; column < width; column++) {
      square[column] += gradient[column] * gradient[column];
      row[column] -= rate * gradient[column] / (sqrtf(square[column]) + epsilon);
    }
  }
  return 0;
}

int sum_rows(const int64_t* ids, int64_t count, int64_t rows, int64_t width, const float* restrict values,
             float* restrict sums, int64_t threads) {
  for (int64_t position = 0; position < count; position++) {
    if (ids[position] < 0 || ids[position] >= rows) return 1;
    float* sum = sums + ids[position] * width;
#pragma omp simd
    for (int64_t column = 0; column < width; column++) sum[column] += values[position * width + column];
  }
  return 0;
}
