// Enough of CUDA to run native/ kernels on the CPU: the 32 lanes of a warp are threads, and warps run in turn.

#include <math.h>

#include <atomic>
#include <barrier>
#include <thread>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline

struct Index {
  unsigned x;
};
inline thread_local Index threadIdx, blockIdx;
inline constexpr Index blockDim{64};
inline std::barrier<> lanes_in_step(32);
inline float exchanged[32];

inline float atomicAdd(float* address, float value) { return std::atomic_ref<float>(*address).fetch_add(value); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  exchanged[threadIdx.x % 32] = value;
  lanes_in_step.arrive_and_wait();
  const float received = exchanged[(threadIdx.x % 32) ^ distance];
  lanes_in_step.arrive_and_wait();
  return received;
}

// As in cuLaunchKernel, `arguments` points to the address of each argument.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), long long threads, void** arguments) {
  const long long grid_threads = (threads + blockDim.x - 1) / blockDim.x * blockDim.x;
  std::vector<std::jthread> lanes;
  for (unsigned lane = 0; lane < 32; ++lane) {
    lanes.emplace_back([=] {
      for (long long thread = lane; thread < grid_threads; thread += 32) {
        blockIdx.x = thread / blockDim.x;
        threadIdx.x = thread % blockDim.x;
        [&]<size_t... At>(std::index_sequence<At...>) {
          kernel(*static_cast<Parameters*>(arguments[At])...);
        }(std::index_sequence_for<Parameters...>{});
      }
    });
  }
}

#define EXPORT(kernel) \
  extern "C" void launch_##kernel(long long threads, void** arguments) { launch(kernel, threads, arguments); }
