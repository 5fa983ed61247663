// Sparse reads and updates of a table on the CPU: the twin of sparse_update.cu.
//
// A large table's rows are cache misses, so each loop asks for the rows that it will need next.

#include <math.h>
#include <omp.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
// A narrow row is a single instruction, which a loop of unknown length would multiply.
#define BY_WIDTH(width, call) (width == 1 ? call(1) : width == 16 ? call(16) : call(width))

enum { kAhead = 16, kValuesForThreads = 1 << 15 };
// In the order of RULES in kernels/sparse_update.py.
enum { kAdagrad, kRowwiseAdagrad, kAdam, kSgd };

typedef struct {
  int64_t rule;
  float *table, *squares, *means;
  float rate, epsilon, beta1, beta2;
} Optimizer;

static int has_stray(const int64_t* ids, int64_t count, int64_t rows) {
  int64_t signs = 0;
  for (int64_t position = 0; position < count; position++) signs |= ids[position] | (rows - 1 - ids[position]);
  return signs < 0;
}

INLINE void add(float* restrict sum, const float* restrict values, int64_t width) {
#pragma omp simd
  for (int64_t column = 0; column < width; column++) sum[column] += values[column];
}

INLINE void update_row(const Optimizer o, int64_t id, const float* restrict gradient, int64_t width) {
  float* restrict row = o.table + id * width;
  if (o.rule == kAdagrad) {
    float* restrict square = o.squares + id * width;
#pragma omp simd
    for (int64_t column = 0; column < width; column++) {
      square[column] += gradient[column] * gradient[column];
      row[column] -= o.rate * gradient[column] / (sqrtf(square[column]) + o.epsilon);
    }
  } else if (o.rule == kAdam) {
    float *restrict square = o.squares + id * width, *restrict mean = o.means + id * width;
#pragma omp simd
    for (int64_t column = 0; column < width; column++) {
      mean[column] = o.beta1 * mean[column] + (1 - o.beta1) * gradient[column];
      square[column] = o.beta2 * square[column] + (1 - o.beta2) * gradient[column] * gradient[column];
      row[column] -= o.rate * mean[column] / (sqrtf(square[column]) + o.epsilon);
    }
  } else {
    float scale = o.rate;
    if (o.rule == kRowwiseAdagrad) {
      float total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t column = 0; column < width; column++) total += gradient[column] * gradient[column];
      o.squares[id] += total / width;
      scale /= sqrtf(o.squares[id]) + o.epsilon;
    }
#pragma omp simd
    for (int64_t column = 0; column < width; column++) row[column] -= scale * gradient[column];
  }
}

// Lists each distinct id's first position in `firsts`, and gives each position its id's as its owner.
// `numbers` has an entry for each row, of any value: a place in `firsts`, which counts only if that confirms it.
static int64_t number_ids(const int64_t* ids, int64_t count, uint32_t* numbers, uint32_t* owners, uint32_t* firsts) {
  uint32_t found = 0;
  for (int64_t position = 0; position < count; position++) {
    if (position + kAhead < count) __builtin_prefetch(numbers + ids[position + kAhead], 1);
    // Without branches, since whether an id is new cannot be predicted.
    firsts[found] = (uint32_t)position;
    const uint32_t stored = numbers[ids[position]], candidate = stored < found ? stored : found;
    const uint32_t number = ids[firsts[candidate]] == ids[position] ? candidate : found;
    numbers[ids[position]] = number;
    owners[position] = firsts[number];
    found += number == found;
  }
  return found;
}

INLINE void merge_and_update(const Optimizer o, const int64_t* ids, int64_t count, const uint32_t* owners,
                             const uint32_t* firsts, int64_t found, float* gradients, int64_t width) {
  const uint64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
  // One thread adds up all of an id's gradients, in order. So the result does not depend on `threads`.
  for (int64_t position = 0; position < count; position++) {
    const uint32_t owner = owners[position];
    if (owner != position && ((owner * 0x9e3779b1u) * threads) >> 32 == thread) {
      add(gradients + owner * width, gradients + position * width, width);
    }
  }
#pragma omp barrier
#pragma omp for schedule(static)
  for (int64_t number = 0; number < found; number++) {
    if (number + kAhead < found) {
      const int64_t next = firsts[number + kAhead], id = ids[next];
      __builtin_prefetch(gradients + next * width);
      __builtin_prefetch(o.table + id * width, 1);
      __builtin_prefetch(o.squares + (o.rule == kRowwiseAdagrad ? id : id * width), 1);
    }
    update_row(o, ids[firsts[number]], gradients + firsts[number] * width, width);
  }
}

// `scratch` has 2 * count entries. Returns 1, having changed nothing, if an id is not a row of the table.
int apply(const int64_t* ids, int64_t count, int64_t rows, int64_t width, float* gradients, uint32_t* numbers,
          uint32_t* scratch, int64_t rule, float* table, float* squares, float* means, float rate, float epsilon,
          float beta1, float beta2, int64_t threads) {
  if (has_stray(ids, count, rows)) return 1;
  const Optimizer optimizer = {rule, table, squares, means, rate, epsilon, beta1, beta2};
  const int64_t found = number_ids(ids, count, numbers, scratch, scratch + count);
  // Threads would share the cache lines of narrower rows.
#pragma omp parallel num_threads(threads) if (width >= 16 && count * width >= kValuesForThreads)
#define CALL(WIDTH) merge_and_update(optimizer, ids, count, scratch, scratch + count, found, gradients, WIDTH)
  BY_WIDTH(width, CALL);
#undef CALL
  return 0;
}

INLINE void copy_rows(const int64_t* ids, int64_t count, const float* table, float* restrict copies, int64_t width) {
#pragma omp for schedule(static)
  for (int64_t position = 0; position < count; position++) {
    if (position + 2 * kAhead < count) __builtin_prefetch(table + ids[position + 2 * kAhead] * width);
    __builtin_memcpy(copies + position * width, table + ids[position] * width, width * sizeof(float));
  }
}

int take_rows(const int64_t* ids, int64_t count, int64_t rows, int64_t width, const float* table, float* copies,
              int64_t threads) {
  if (has_stray(ids, count, rows)) return 1;
#pragma omp parallel num_threads(threads) if (count * width >= kValuesForThreads)
#define CALL(WIDTH) copy_rows(ids, count, table, copies, WIDTH)
  BY_WIDTH(width, CALL);
#undef CALL
  return 0;
}

int sum_rows(const int64_t* ids, int64_t count, int64_t rows, int64_t width, const float* values, float* sums,
             int64_t threads) {
  if (has_stray(ids, count, rows)) return 1;
#define CALL(WIDTH) add(sums + ids[position] * WIDTH, values + position * WIDTH, WIDTH)
  for (int64_t position = 0; position < count; position++) BY_WIDTH(width, CALL);
#undef CALL
  return 0;
}
