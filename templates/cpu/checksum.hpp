// The checksum: each little-endian word times its position, summed modulo 2^32.
#pragma once

#include "cpu/access.hpp"
#include "cpu/threads.hpp"

namespace ckpy::cpu {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words are loaded as they lie in memory");

// Each chain takes a stretch of its own, since memory serves several streams faster than one.
template <class Words, int kChains>
uint32_t weigh_words(const char* data, Range words, uint32_t start_word) {
  constexpr int kWidth = kLanes<Words>;
  Words sums{};
  const auto add = [&](int64_t word, auto count, Words weights) CKPY_LAMBDA {
    prefetch(data + 4 * word, kLeadBytes / kChains);
    sums += load_raw<Words>(data + 4 * word, count) * weights;
  };
  const auto weights_at = [&](int64_t word) CKPY_LAMBDA {
    return Words(lane_numbers<Words>()) + (start_word + uint32_t(word) + 1);
  };
  const int64_t stretch = words.size() / (kChains * kWidth) * kWidth;
  auto weights = Fields<Words, kChains>::from(
      [&](int chain) CKPY_LAMBDA { return weights_at(words.begin + chain * stretch); });
  for (int64_t word = words.begin; word < words.begin + stretch; word += kWidth) {
    weights.for_each([&](Words& own, int chain) CKPY_LAMBDA {
      add(word + chain * stretch, Whole{}, own);
      own += kWidth;
    });
  }
  words.begin += kChains * stretch;
  for_each_vector<Words>(words.size(), [&](int64_t offset, auto count) CKPY_LAMBDA {
    add(words.begin + offset, count, weights_at(words.begin + offset));
  });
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
