// The bounds of kernels/knn_bounds.py in float32, without storing the scores. That file calls it on one thread
// for each tile of queries, and holds its reference.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define real float
#define NAMED(name) name##_float32
#include "tile.h"

// Whole tiles, and whole groups of any size.
#define BLOCK_ROWS 48

static inline float higher(float best, float other) { return other > best || other != other ? other : best; }

// `center`, `scales` and `biases` may be NULL. A query's bounds begin `bound_step` after the last one's.
int write_bounds(const float *queries, const float *slacks, const float *rows, const float *center,
                 const float *scales, const float *biases, const float *norms, float *bounds, int64_t bound_step,
                 int64_t query_count, int64_t count, int64_t width, int64_t group, int64_t threads) {
  int64_t padded = ROUNDED_UP(query_count, TILE_COLUMNS), size = (padded + BLOCK_ROWS) * width * sizeof(float);
  float *panels = aligned_alloc(64, ROUNDED_UP(size, 64));
  if (!panels) return 1;
  memset(panels, 0, size);
  float *block = panels + padded * width;
  for (int64_t query = 0; query < query_count; query++) {
    float *column = panels + query / TILE_COLUMNS * TILE_COLUMNS * width + query % TILE_COLUMNS;
    for (int64_t at = 0; at < width; at++) column[at * TILE_COLUMNS] = queries[query * width + at];
  }
  for (int64_t start = 0; start < count; start += BLOCK_ROWS) {
    int length = count - start < BLOCK_ROWS ? count - start : BLOCK_ROWS;
    memcpy(block, rows + start * width, length * width * sizeof(float));
    for (int row = 0; center && row < length; row++)
      for (int64_t at = 0; at < width; at++) block[row * width + at] -= center[at];
    for (int64_t left = 0; left < query_count; left += TILE_COLUMNS) {
      float scores[BLOCK_ROWS][TILE_COLUMNS];
      const float *panel = panels + left * width;
      for (int top = 0; top < length; top += TILE_ROWS) {
        const float *next = left ? panel + TILE_COLUMNS * width : rows + (start + BLOCK_ROWS + top) * width;
        NAMED(tile_product)(block + top * width, width, 1, panel, TILE_COLUMNS, width, scores[top], TILE_COLUMNS,
                            (const char *)next);
      }
      for (int first = 0; first < length; first += group) {
        float highest[TILE_COLUMNS], longest = 0;
        for (int column = 0; column < TILE_COLUMNS; column++) highest[column] = -INFINITY;
        for (int row = first; row < first + group && row < length; row++) {
          float scale = scales ? scales[start + row] : 1, bias = biases ? biases[start + row] : 0;
          longest = higher(longest, norms[start + row]);
          if (bias == -INFINITY) continue;
#pragma omp simd
          for (int column = 0; column < TILE_COLUMNS; column++)
            highest[column] = higher(highest[column], scores[row][column] * scale + bias);
        }
        float *own = bounds + left * bound_step + (start + first) / group;
        for (int column = 0; column < TILE_COLUMNS && left + column < query_count; column++)
          own[column * bound_step] = highest[column] + longest * slacks[left + column];
      }
    }
  }
  free(panels);
  return 0;
}
