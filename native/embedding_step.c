// The work between the matrix products of an embedding step, on the CPU, for product decoders under the
// softmax loss. Each kernel finishes a row while it is in the first-level cache, where torch would pass
// over the whole batch for every operation. The layout is that of `Batch` in compute/embeddings/sampling.py.

#include <math.h>
#include <stdint.h>

enum { DOT, DISTMULT, COMPLEX };

// The same edge in the other direction.
static inline int64_t mirror_of(int64_t row, int64_t queries) {
  return row - row % queries + (row + queries / 2) % queries;
}

// e to the power x <= 0, to six digits, in a form that vectorises. It stops at 2^-60, so that no subnormal
// number slows the matrix products. NaN stays NaN.
static inline float exponential(float x) {
  const float scaled = x * 1.44269504f;
  const float power = scaled < -60.0f ? -60.0f : scaled;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  union {
    float value;
    uint32_t bits;
  } whole = {power + 12582912.0f};
  const float rest = (power - (whole.value - 12582912.0f)) * 0.69314718f;
  whole.bits = (whole.bits + 127) << 23;
  const float tail = 1.0f / 6 + rest * (1.0f / 24 + rest * (1.0f / 120 + rest * (1.0f / 720)));
  return whole.value * (1 + rest * (1 + rest * (0.5f + rest * tail)));
}

void gather_queries(const float* entities, const float* relations, const int64_t* entity_ids,
                    const int64_t* relation_ids, float* out_queries, float* out_positives, int64_t count,
                    int64_t queries, int64_t dim, int64_t model, int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < count; row++) {
    const float* source = entities + entity_ids[row] * dim;
    const float* target = entities + entity_ids[mirror_of(row, queries)] * dim;
    const float* relation = model == DOT ? source : relations + relation_ids[row] * dim;
    float* query = out_queries + row * dim;
    if (model == COMPLEX) {
#pragma omp simd
      for (int64_t re = 0; re < dim; re += 2) {
        query[re] = source[re] * relation[re] - source[re + 1] * relation[re + 1];
        query[re + 1] = source[re] * relation[re + 1] + source[re + 1] * relation[re];
      }
    } else {
#pragma omp simd
      for (int64_t at = 0; at < dim; at++) query[at] = source[at] * (model == DOT ? 1 : relation[at]);
    }
    float positive = 0;
#pragma omp simd reduction(+ : positive)
    for (int64_t at = 0; at < dim; at++) positive += query[at] * target[at];
    out_positives[row] = positive;
  }
}

// Replaces the negatives' scores by their gradients.
void softmax_gradients(float* scores, const float* positives, const float* weights, const float* log_weights,
                       const int64_t* target_columns, float* out_d_positives, float* out_losses, int64_t count,
                       int64_t queries, int64_t negatives, int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < count; row++) {
    float* logits = scores + row * negatives;
    const float* log_weight = log_weights + row / queries * negatives;
    if (target_columns[row] >= 0) logits[target_columns[row]] = -INFINITY;
    float peak = positives[row];
#pragma omp simd reduction(max : peak)
    for (int64_t at = 0; at < negatives; at++) {
      const float logit = logits[at] + log_weight[at];
      logits[at] = logit;
      peak = logit > peak ? logit : peak;
    }
    float others = 0;
#pragma omp simd reduction(+ : others)
    for (int64_t at = 0; at < negatives; at++) {
      logits[at] = exponential(logits[at] - peak);
      others += logits[at];
    }
    const float total = others + exponential(positives[row] - peak);
    const float scale = weights[row] / total;
#pragma omp simd
    for (int64_t at = 0; at < negatives; at++) logits[at] *= scale;
    out_d_positives[row] = -others * scale;
    out_losses[row] = weights[row] * (logf(total) + peak - positives[row]);
  }
}

// `d_sources` comes in holding the queries' gradients from their negatives. A source is also its mirror's
// target, so it gets that gradient too, and twice the N3 penalty.
void decoder_gradients(const float* entities, const float* relations, const int64_t* entity_ids,
                       const int64_t* relation_ids, const float* weights, const float* all_queries,
                       const float* d_positives, float* d_sources, float* out_d_relations, int64_t count,
                       int64_t queries, int64_t dim, int64_t model, float n3, int64_t threads) {
#pragma omp parallel for num_threads(threads)
  for (int64_t row = 0; row < count; row++) {
    const int64_t mirror = mirror_of(row, queries);
    const float* source = entities + entity_ids[row] * dim;
    const float* target = entities + entity_ids[mirror] * dim;
    const float* mirror_query = all_queries + mirror * dim;
    const float d_positive = d_positives[row], d_mirror = d_positives[mirror], penalty = 3 * n3 * weights[row];
    float* d_source = d_sources + row * dim;
    if (model == DOT) {
#pragma omp simd
      for (int64_t at = 0; at < dim; at++) {
        d_source[at] += (d_positive + d_mirror) * target[at] + 2 * penalty * fabsf(source[at]) * source[at];
      }
      continue;
    }
    const float* relation = relations + relation_ids[row] * dim;
    float* d_relation = out_d_relations + row * dim;
    if (model == DISTMULT) {
#pragma omp simd
      for (int64_t at = 0; at < dim; at++) {
        const float d_query = d_source[at] + d_positive * target[at], s = source[at], r = relation[at];
        d_source[at] = d_query * r + d_mirror * mirror_query[at] + 2 * penalty * fabsf(s) * s;
        d_relation[at] = d_query * s + penalty * fabsf(r) * r;
      }
      continue;
    }
#pragma omp simd
    for (int64_t re = 0; re < dim; re += 2) {
      const int64_t im = re + 1;
      const float d_re = d_source[re] + d_positive * target[re], d_im = d_source[im] + d_positive * target[im];
      const float s_re = source[re], s_im = source[im], r_re = relation[re], r_im = relation[im];
      const float s_decay = 2 * penalty * sqrtf(s_re * s_re + s_im * s_im);
      const float r_decay = penalty * sqrtf(r_re * r_re + r_im * r_im);
      d_source[re] = d_re * r_re + d_im * r_im + d_mirror * mirror_query[re] + s_decay * s_re;
      d_source[im] = d_im * r_re - d_re * r_im + d_mirror * mirror_query[im] + s_decay * s_im;
      d_relation[re] = d_re * s_re + d_im * s_im + r_decay * r_re;
      d_relation[im] = d_im * s_re - d_re * s_im + r_decay * r_im;
    }
  }
}
