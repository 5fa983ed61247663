// The dot products of all pairs of a row's vectors, and their gradient. Pair (i, j), j < i, is number
// i (i - 1) / 2 + j of a row of `stride` dots. The matrices are so small that a batched BLAS call spends most
// of its time on set-up. A few copies of one row must fit the stack.

#include <stdint.h>
#include <string.h>

enum { kLanes = 8 };
typedef float Lanes __attribute__((vector_size(kLanes * sizeof(float)), aligned(sizeof(float)), may_alias));
#define AT(address) (*(Lanes*)(address))

static int64_t padded(int64_t count) { return (count + 2 * kLanes - 1) / (2 * kLanes) * (2 * kLanes); }

void pairwise_dots(const float* vectors, int64_t rows, int64_t fields, int64_t width, int64_t stride, float* dots,
                   int64_t threads) {
  const int64_t pitch = padded(fields), pairs = fields * (fields - 1) / 2;
#pragma omp parallel num_threads(threads)
  {
    float transposed[width * pitch], found[pairs + 2 * kLanes];
    memset(transposed, 0, sizeof transposed);
#pragma omp for schedule(static)
    for (int64_t row = 0; row < rows; row++) {
      const float* own = vectors + row * fields * width;
      for (int64_t i = 0; i < fields; i++) {
        for (int64_t column = 0; column < width; column++) transposed[column * pitch + i] = own[i * width + column];
      }
      for (int64_t i = 1; i < fields; i++) {
        for (int64_t first = 0; first < i; first += 2 * kLanes) {
          Lanes low = {0}, high = {0};
          for (int64_t column = 0; column < width; column++) {
            low += own[i * width + column] * AT(transposed + column * pitch + first);
            high += own[i * width + column] * AT(transposed + column * pitch + first + kLanes);
          }
          // Lanes beyond `i` are overwritten by the next field's pairs.
          AT(found + i * (i - 1) / 2 + first) = low;
          AT(found + i * (i - 1) / 2 + first + kLanes) = high;
        }
      }
      memcpy(dots + row * stride, found, pairs * sizeof(float));
      memset(dots + row * stride + pairs, 0, (stride - pairs) * sizeof(float));
    }
  }
}

void pairwise_dots_backward(const float* vectors, int64_t rows, int64_t fields, int64_t width, int64_t stride,
                            const float* gradients, float* result, int64_t threads) {
  const int64_t pitch = padded(width);
#pragma omp parallel num_threads(threads)
  {
    float own[fields * pitch], sums[fields * pitch];
    memset(own, 0, sizeof own);
#pragma omp for schedule(static)
    for (int64_t row = 0; row < rows; row++) {
      for (int64_t i = 0; i < fields; i++) {
        memcpy(own + i * pitch, vectors + (row * fields + i) * width, width * sizeof(float));
      }
      for (int64_t first = 0; first < pitch; first += 2 * kLanes) {
        const float* gradient = gradients + row * stride;
        for (int64_t i = 0; i < fields; i++) {
          const Lanes own_low = AT(own + i * pitch + first), own_high = AT(own + i * pitch + first + kLanes);
          Lanes low = {0}, high = {0};
          for (int64_t j = 0; j < i; j++) {
            const float factor = *gradient++;
            low += factor * AT(own + j * pitch + first);
            high += factor * AT(own + j * pitch + first + kLanes);
            AT(sums + j * pitch + first) += factor * own_low;
            AT(sums + j * pitch + first + kLanes) += factor * own_high;
          }
          AT(sums + i * pitch + first) = low;
          AT(sums + i * pitch + first + kLanes) = high;
        }
      }
      for (int64_t i = 0; i < fields; i++) {
        memcpy(result + (row * fields + i) * width, sums + i * pitch, width * sizeof(float));
      }
    }
  }
}
