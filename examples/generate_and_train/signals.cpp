// Stands in for a simulator: the noisy ringing of a struck object, from two numbers and a seed.

#include <cmath>
#include <cstdint>
#include <random>

// Writes `count` recordings of `length` values each. `pitch` and `damping` are from 0 to 1.
extern "C" void simulate(std::uint64_t seed, float pitch, float damping, int count, int length, float* out) {
    const float turn = 6.2831853f;
    const float radians_per_value = turn * (0.05f + 0.3f * pitch);
    const float decay_per_value = std::exp(-(0.5f + 4.0f * damping) / length);

    std::mt19937_64 random(seed);
    std::uniform_real_distribution<float> phases(0.0f, turn);
    std::normal_distribution<float> noise(0.0f, 0.1f);
    for (int recording = 0; recording < count; ++recording) {
        const float phase = phases(random);
        float amplitude = 1.0f;
        for (int t = 0; t < length; ++t) {
            *out++ = amplitude * std::sin(phase + radians_per_value * t) + noise(random);
            amplitude *= decay_per_value;
        }
    }
}
