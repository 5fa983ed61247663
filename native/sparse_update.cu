// Sparse optimizer updates for embedding tables. Compiled at run time by NVRTC, so it has no includes.
//
// A step lists `count` row ids, each with a gradient of `width` floats. Ids repeat, and a rule such as
// Adagrad must see the sum of a row's gradients once. Three launches do that without sorting:
//   elect_owners     one position per distinct id wins a race for `owners[id]`
//   merge_gradients  every other position adds its gradient to the winner's
//   apply_<rule>     each winner updates its row
// Positions with a negative id are padding. The last two kernels give each position one warp.

constexpr int kWarp = 32;

__device__ __forceinline__ long long thread_index() {
  return static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }

// The row that this warp updates, or -1. All lanes of a warp get the same answer.
__device__ __forceinline__ long long owned_row(const long long* ids, const int* owners, long long count) {
  const long long position = thread_index() / kWarp;
  if (position >= count) return -1;
  const long long id = ids[position];
  return id >= 0 && owners[id] == position ? id : -1;
}

extern "C" __global__ void elect_owners(const long long* ids, int* owners, long long count) {
  const long long position = thread_index();
  if (position < count && ids[position] >= 0) owners[ids[position]] = static_cast<int>(position);
}

extern "C" __global__ void merge_gradients(const long long* ids, const int* owners, long long count,
                                           long long width, float* gradients) {
  const long long position = thread_index() / kWarp;
  if (position >= count || ids[position] < 0) return;
  const long long owner = owners[ids[position]];
  if (owner == position) return;
  for (long long column = lane(); column < width; column += kWarp) {
    atomicAdd(gradients + owner * width + column, gradients[position * width + column]);
  }
}

extern "C" __global__ void apply_sgd(const long long* ids, const int* owners, long long count, long long width,
                                     const float* gradients, float* table, float rate) {
  const long long row = owned_row(ids, owners, count);
  if (row < 0) return;
  const float* gradient = gradients + thread_index() / kWarp * width;
  for (long long column = lane(); column < width; column += kWarp) {
    table[row * width + column] -= rate * gradient[column];
  }
}

extern "C" __global__ void apply_adagrad(const long long* ids, const int* owners, long long count,
                                         long long width, const float* __restrict__ gradients,
                                         float* __restrict__ table, float rate, float epsilon,
                                         float* __restrict__ squares) {
  const long long row = owned_row(ids, owners, count);
  if (row < 0) return;
  const float* gradient = gradients + thread_index() / kWarp * width;
  for (long long column = lane(); column < width; column += kWarp) {
    const long long at = row * width + column;
    const float g = gradient[column];
    const float square = squares[at] + g * g;
    squares[at] = square;
    table[at] -= rate * g / (sqrtf(square) + epsilon);
  }
}

extern "C" __global__ void apply_rowwise_adagrad(const long long* ids, const int* owners, long long count,
                                                 long long width, const float* gradients, float* table,
                                                 float rate, float epsilon, float* squares) {
  const long long row = owned_row(ids, owners, count);
  if (row < 0) return;
  const float* gradient = gradients + thread_index() / kWarp * width;
  // Lane 0 alone touches the accumulator, so no lane can read it after it has been written.
  float square = lane() == 0 ? squares[row] : 0.0f;
  for (long long column = lane(); column < width; column += kWarp) {
    square += gradient[column] * gradient[column] / width;
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    square += __shfl_xor_sync(0xffffffffu, square, distance);
  }
  if (lane() == 0) squares[row] = square;
  const float scale = rate / (sqrtf(square) + epsilon);
  for (long long column = lane(); column < width; column += kWarp) {
    table[row * width + column] -= scale * gradient[column];
  }
}

// `steps` is on the device so that a replayed CUDA graph sees it advance.
extern "C" __global__ void apply_adam(const long long* ids, const int* owners, long long count, long long width,
                                      const float* __restrict__ gradients, float* __restrict__ table,
                                      float rate, float epsilon, float* __restrict__ squares,
                                      float* __restrict__ means, const long long* steps, float beta1,
                                      float beta2) {
  const long long row = owned_row(ids, owners, count);
  if (row < 0) return;
  const float* gradient = gradients + thread_index() / kWarp * width;
  const float step = static_cast<float>(*steps);
  const float scale = rate * sqrtf(1.0f - powf(beta2, step)) / (1.0f - powf(beta1, step));
  for (long long column = lane(); column < width; column += kWarp) {
    const long long at = row * width + column;
    const float g = gradient[column];
    const float mean = beta1 * means[at] + (1.0f - beta1) * g;
    const float square = beta2 * squares[at] + (1.0f - beta2) * g * g;
    means[at] = mean;
    squares[at] = square;
    table[at] -= scale * mean / (sqrtf(square) + epsilon);
  }
}
