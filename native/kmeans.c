// A round of k-means, whole or in the parts that BLAS does not do. kernels/kmeans.py calls them on one thread
// for each tile, and holds their references. The file includes itself once for each type of number.

#ifndef real
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <tgmath.h>

#define SOURCE "kmeans.c"
#include "both_types.h"

#else
#include "tile.h"

static inline double NAMED(squared_distance)(const real *row, const double *center, int64_t width) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t at = 0; at < width; at++) sum += (row[at] - center[at]) * (row[at] - center[at]);
  return sum;
}

// Each row's nearest centre: that of the lowest score + bias, unless rounding may have decided between several.
void NAMED(label_rows)(const real *rows, const double *exact_centers, const real *shifted_rows, real *scores,
                       const real *biases, const real *lengths, const real *bounds, int64_t *labels,
                       int64_t count, int64_t centers, int64_t width, int64_t score_step, int64_t threads) {
  real longest = bounds[0], error = bounds[1], least_slack = bounds[2];
  for (int64_t at = 0; at < count; at++) {
    const real *row = shifted_rows + at * width;
    real *score = scores + at * score_step;
    real squares = 0, lowest = INFINITY;
#pragma omp simd reduction(+ : squares)
    for (int column = 0; column < width; column++) squares += row[column] * row[column];
#pragma omp simd reduction(min : lowest)
    for (int center = 0; center < centers; center++) {
      score[center] += biases[center];
      lowest = score[center] < lowest ? score[center] : lowest;
    }
    int best = 0;
#pragma omp simd reduction(max : best)
    for (int center = 0; center < centers; center++) {
      int found = score[center] == lowest ? center : 0;
      best = found > best ? found : best;
    }
    real length = sqrt(squares), reach = fmin(2 * length + lengths[best], longest);
    real limit = lowest + (error * reach * (2 * length + reach) + least_slack);
    int beaten = 0;
#pragma omp simd reduction(+ : beaten)
    for (int center = 0; center < centers; center++) beaten += score[center] > limit;
    double least = INFINITY;
    for (int center = 0; center < centers && beaten != centers - 1; center++) {
      if (score[center] > limit) continue;
      double distance = NAMED(squared_distance)(rows + at * width, exact_centers + center * width, width);
      if (distance < least) least = distance, best = center;
    }
    labels[at] = best;
  }
}

void NAMED(measure_rows)(const real *rows, const double *centers, const int64_t *labels, double *squares,
                         int64_t count, int64_t width, int64_t threads) {
  for (int64_t at = 0; at < count; at++)
    squares[at] = NAMED(squared_distance)(rows + at * width, centers + labels[at] * width, width);
}

// Adds each row to its centre's sums, and 1 to the count that follows them.
void NAMED(sum_rows)(const real *rows, const int64_t *labels, double *sums, int64_t count, int64_t width,
                     int64_t threads) {
  for (int64_t at = 0; at < count; at++) {
    const real *restrict row = rows + at * width;
    double *restrict sum = sums + labels[at] * (width + 1);
    for (int column = 0; column < width; column++) sum[column] += row[column];
    sum[width] += 1;
  }
}

// A whole round on a few rows at a time, while they are in the cache: their scores, their labels and, unless
// it is NULL, `sums`. `weights` has a column for each centre, and `step` columns with its padding.
int NAMED(assign_rows)(const real *rows, const double *exact_centers, const real *shifted_rows,
                       const real *weights, const real *biases, const real *lengths, const real *bounds,
                       int64_t *labels, double *sums, int64_t count, int64_t centers, int64_t width, int64_t step,
                       int64_t threads) {
  real *scores = malloc(TILE_ROWS * (step + width) * sizeof(real));
  if (!scores) return 1;
  for (int64_t start = 0; start < count; start += TILE_ROWS) {
    int64_t length = count - start < TILE_ROWS ? count - start : TILE_ROWS;
    const real *tile = shifted_rows + start * width;
    if (length < TILE_ROWS) {
      real *filled = memset(scores + TILE_ROWS * step, 0, TILE_ROWS * width * sizeof(real));
      tile = memcpy(filled, tile, length * width * sizeof(real));
    }
    const char *next = (const char *)(tile + 2 * TILE_ROWS * width);
    for (int64_t left = 0; left < centers; left += TILE_COLUMNS) {
      // One product fetches as many bytes as a tile of float32 has, so one of float64 takes two.
      const char *part = next + (sizeof(real) == 8 && left / TILE_COLUMNS % 2 ? 64 * width : 0);
      NAMED(tile_product)(tile, width, 1, weights + left, step, width, scores + left, step, part);
    }
    NAMED(label_rows)(rows + start * width, exact_centers, tile, scores, biases, lengths, bounds, labels + start,
                      length, centers, width, step, 1);
    if (sums) NAMED(sum_rows)(rows + start * width, labels + start, sums, length, width, 1);
  }
  free(scores);
  return 0;
}
#endif
