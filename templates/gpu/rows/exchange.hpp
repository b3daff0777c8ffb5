// Sums across a block's threads, which all of them get, always in the same order.
#pragma once

#include "common/rows/arithmetic.hpp"
#include "gpu/team.hpp"

namespace ckpy::rows {

// From the lane whose number differs in these bits. The whole wave calls it.
template <class Value>
CKPY_DEVICE Value shuffle_across(const Value& value, int bits) {
#if defined(__CUDACC__)
  return word_by_word(value, [=](uint32_t word) { return __shfl_xor_sync(~0u, word, bits); });
#elif defined(__HIP__)
  const int from = (thread_index() ^ bits) % kWave * 4;
  return word_by_word(
      value, [=](uint32_t word) { return uint32_t(__builtin_amdgcn_ds_bpermute(from, word)); });
#else
  return shuffle_down(value, (thread_index() ^ bits) - thread_index());
#endif
}

// The whole wave calls it.
CKPY_DEVICE bool any_in_wave(bool holds) {
#if defined(__CUDACC__)
  return __any_sync(~0u, holds);
#elif defined(__HIP__)
  return __any(holds);
#else
  for (int bit = 1; bit < kWave; bit *= 2) holds |= shuffle_across(holds, bit);
  return holds;
#endif
}

// Values that shared memory moves up to 16 bytes at a time.
template <class T, int kCount>
struct alignas(smaller<int>(16, sizeof(T) * kCount)) Bundle : Fields<T, kCount> {};

// The sum over the lanes that differ in the bits of a mask, which has no gaps.
template <class T, int kCount>
CKPY_DEVICE Fields<T, kCount> sum_across(Fields<T, kCount> own, int lanes) {
  if constexpr (sizeof(own) <= 8) {  // The loop would cost as much as the shuffles.
    if (lanes == 0) return own;
    CKPY_UNROLL
    for (int bit = 1; bit < kWave; bit *= 2) {
      if (bit == 8 && lanes < bit) break;
      const auto other = shuffle_across(own, bit);
      if (lanes & bit) own = own + other;
    }
  } else {
    CKPY_NO_UNROLL
    for (int bit = lanes & -lanes; lanes & bit; bit *= 2) own = own + shuffle_across(own, bit);
  }
  return own;
}

template <int kBlock>
class Exchange {
 public:
  CKPY_DEVICE explicit Exchange(int area_bytes) : area_bytes_(area_bytes) {}

  // The sum over each group of threads. The whole block calls it.
  template <class T, int kCount>
  CKPY_DEVICE Fields<T, kCount> sum(Fields<T, kCount> own, const ThreadBits& group) {
    own = sum_across(own, group.lanes);
    if (!group.meets()) return own;
    const int thread = thread_index(), below = (1 << group.low) - 1;
    auto* posts = next_area<Bundle<T, kCount>>();
    if ((thread & group.lanes) == 0)
      posts[(thread >> group.wave_end << group.low) + (thread & below)] = {own};
    block_sync();
    const int span = group.waves << group.low, readers = group.gatherers | below;
    posts += (thread >> group.high) * span;
    // Read as plain fields, a post would come a word at a time, with bank conflicts.
    const auto read = [&](int first) -> Bundle<T, kCount> {
      return posts[first + (thread & readers)];
    };
    Fields<T, kCount> part = read(0);
    CKPY_NO_UNROLL
    for (int next = readers + 1; next < span; next += readers + 1) part = part + read(next);
    return sum_across(part, group.gatherers);
  }

  // Whether it holds for any of the threads that must agree to call `sum` for this group: a wave,
  // or the whole block if the group meets at a barrier. A group's own threads agree already.
  CKPY_DEVICE bool any(bool holds, const ThreadBits& group) {
    holds = any_in_wave(holds);
    if (!group.meets() || group.waves == kBlock / kWave) return holds;
    int* const posts = next_area<int>();
    if (thread_index() % kWave == 0) posts[thread_index() / kWave] = holds;
    block_sync();
    return any_in_wave(posts[thread_index() % (kBlock / kWave)]);
  }

 private:
  // Two areas take turns, so one barrier is enough.
  template <class Post>
  CKPY_DEVICE Post* next_area() {
    area_at_ = area_bytes_ - area_at_;
    return shared_array<Post>(area_at_);
  }

  const int area_bytes_;
  int area_at_ = 0;
};

}  // namespace ckpy::rows
