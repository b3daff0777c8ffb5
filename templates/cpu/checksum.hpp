// The checksum: each little-endian word times its position, summed modulo 2^32.
#pragma once

#include "cpu/access.hpp"
#include "cpu/threads.hpp"

namespace ckpy::cpu {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are loaded as they lie in memory");

template <class Words, int kChains>
uint32_t weigh_words(const char* data, Range words, uint32_t start_word) {
  constexpr int64_t kStep = kChains * kLanes<Words>;
  Words sums{}, weights = Words(lane_numbers<Words>()) + (start_word + uint32_t(words.begin) + 1);
  const auto add = [&](int64_t word, auto count) CKPY_LAMBDA {
    const char* address = data + 4 * word;
    prefetch(address, kLeadBytes);
    sums += load_raw<Words>(address, count) * weights;
    weights += kLanes<Words>;
  };
  for (; words.size() >= kStep; words.begin += kStep) {
    CKPY_UNROLL
    for (int chain = 0; chain < kChains; ++chain) add(words.begin + chain * kLanes<Words>, Whole{});
  }
  for_each_vector<Words>(words.size(), [&](int64_t offset, auto count)
                                           CKPY_LAMBDA { add(words.begin + offset, count); });
  return sum_of_lanes(sums)[0];
}

template <int kWidth, int kChains>
Failure checksum(const Launch& launch) {
  const Args& args = launch.args;
  const char* data = args.data[CKPY_X];
  const uint32_t start_word = uint32_t(args.scalar[CKPY_START_WORD]);
  ckpy_checksum_result result = {0, 0};
  run_on_team(launch, [&](Team team) {
    const Range words = share_of(args.count / 4, team.member, team.size, 1024);
    const uint32_t sum = weigh_words<Register<uint32_t, kWidth>, kChains>(data, words, start_word);
    __atomic_fetch_add(&result.checksum, sum, __ATOMIC_RELAXED);
  });
  const int64_t last = smaller<int64_t>(args.count, 4);
  if (last > 0) __builtin_memcpy(&result.last_val, data + args.count - last, size_t(last));
  store_element(args.data[CKPY_Y], result);
  return nullptr;
}

}  // namespace ckpy::cpu
