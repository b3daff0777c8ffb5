// Merging states across threads, always in the same order.
#pragma once

#include "gpu/vector.hpp"

namespace ckpy {

struct Params {
  Args args;
  GpuGeometry geometry;
};

struct NestedParams : Params {
  Nest nest;
};

template <class T>
CKPY_DEVICE T* shared_array(int byte_offset) {
  return reinterpret_cast<T*>(shared_memory() + byte_offset);
}

// Leaves in the first of each `width` lanes the merge of them all. The whole wave calls it.
template <class Op>
CKPY_DEVICE typename Op::State merge_lanes(const Op& op, typename Op::State state, int width) {
  CKPY_NO_UNROLL
  for (int distance = width / 2; distance > 0; distance /= 2) {
    state = op.merge(state, shuffle_down(state, distance));
  }
  return state;
}

// Neighbouring threads that look after one of a block's channels. The first of them leads.
struct Team {
  int size, member, channel;
  bool exists, leads;

  CKPY_DEVICE Team(int shift, int channels)
      : size(1 << shift),
        member(thread_index() & (size - 1)),
        channel(thread_index() >> shift),
        exists(channel < channels),
        leads(exists && member == 0) {}

  // Gives the leader the merge of `count` states. The whole block calls it.
  template <class Op, class Read>
  CKPY_DEVICE typename Op::State gather(const Op& op, int count, Read read) const {
    using State = typename Op::State;
    constexpr int kBatch = 4;  // reads in flight
    State merged = op.empty();
    CKPY_NO_UNROLL
    for (int first = member; exists && first < count; first += kBatch * size) {
      State batch[kBatch];
      CKPY_UNROLL
      for (int index = 0; index < kBatch; ++index) {
        batch[index] = op.empty();
        if (first + index * size < count) batch[index] = read(first + index * size);
      }
      merged = op.merge(merged, op.merge(op.merge(batch[0], batch[1]), op.merge(batch[2], batch[3])));
    }
    int width = size;
    while (width / 2 >= larger(count, 1)) width /= 2;
    return merge_lanes(op, merged, width);
  }
};

// The `splits` blocks of a group meet, for the `round`-th time. The first meeting is the whole
// grid's, which needs no counter and so can publish the zeroing of the groups' own.
CKPY_DEVICE void meet_group(uint32_t* counter, int round, int split, int splits) {
  if (round == 0) {
    if (split == 0 && thread_index() == 0) *counter = 0;
    grid_sync();
    return;
  }
  block_sync();
  if (thread_index() == 0) arrive_and_wait(counter, uint32_t(round) * splits);
  block_sync();
}

}  // namespace ckpy
