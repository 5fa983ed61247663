// The Gram matrix and the column sums of rows less a shift, in one pass. kernels/scatter.py calls it on one
// thread for each tile, and holds its reference. The file includes itself once for each type of number.

#ifndef real
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// This many rows are added up in their own type, and the rest in float64.
#define CHUNK_ROWS 128

#define SOURCE "scatter.c"
#include "both_types.h"

#else
#include "tile.h"

// `totals` is zero at first. It gets `width` rows of the Gram matrix, and a last one of sums.
int NAMED(scatter)(const real *rows, const real *shift, double *totals, int64_t count, int64_t width,
                   int64_t threads) {
  // The spare columns take a tile that overhangs, and keep the rows out of one another's sets in the cache.
  int64_t padded = ROUNDED_UP(width, TILE_COLUMNS), step = padded + 16;
  real *chunk = aligned_alloc(64, CHUNK_ROWS * step * sizeof(real));
  if (!chunk) return 1;
  memset(chunk, 0, CHUNK_ROWS * step * sizeof(real));
  for (int64_t start = 0; start < count; start += CHUNK_ROWS) {
    int64_t length = count - start < CHUNK_ROWS ? count - start : CHUNK_ROWS;
    real sums[width];
    memset(sums, 0, sizeof sums);
    for (int64_t row = 0; row < length; row++) {
      const real *restrict given = rows + (start + row) * width;
      real *restrict shifted = chunk + row * step;
      for (int column = 0; column < width; column++) sums[column] += shifted[column] = given[column] - shift[column];
    }
    for (int column = 0; column < width; column++) totals[width * width + column] += sums[column];
    const char *next = (const char *)(rows + (start + length) * width);
    const char *last = next + CHUNK_ROWS * width * sizeof(real);
    for (int64_t left = 0; left < width; left += TILE_COLUMNS) {
      int columns = width - left < TILE_COLUMNS ? width - left : TILE_COLUMNS;
      for (int64_t top = 0; top < left + columns; top += TILE_ROWS) {
        real tile[TILE_ROWS][TILE_COLUMNS];
        NAMED(tile_product)(chunk + top, 1, step, chunk + left, step, length, tile[0], TILE_COLUMNS, next);
        next += next + 64 * CHUNK_ROWS < last ? 64 * CHUNK_ROWS : 0;
        for (int row = 0; row < TILE_ROWS && top + row < width; row++)
          for (int column = 0; column < columns; column++)
            totals[(top + row) * width + left + column] += tile[row][column];
      }
    }
  }
  for (int64_t row = 0; row < width; row++)
    for (int64_t column = 0; column < row; column++) totals[row * width + column] = totals[column * width + row];
  free(chunk);
  return 0;
}
#endif
