// One vector's worth of a block: how an operation reads and writes its tensors.
#pragma once

#include "cpu/elements.hpp"

namespace ckpy::cpu {

// How far ahead of each stream to prefetch. The hardware's own prefetch stops at every page.
inline constexpr int64_t kLeadBytes = 2048;

template <class Op>
inline constexpr int64_t kLead = kLeadBytes / Op::kTensors[kInput].item_bytes;

// Less far, since an output's next page is often not mapped yet, and asking for it is slow.
template <class Op>
inline constexpr int64_t kOutputLead = kLead<Op> / 4;

template <class Op, class Count>
struct Access {
  using V = typename Op::V;
  const Block& block;
  int64_t row, column;
  Count count;

  CKPY_INLINE char* address(int slot) const {
    return block.data[slot] + row * block.pitch[slot] + column * Op::kTensors[slot].item_bytes;
  }

  CKPY_INLINE bool has(Slot slot) const { return block.data[slot] != nullptr; }

  template <class T>
  CKPY_INLINE V read(Slot slot) const {
    return load<T, V>(address(slot), count);
  }

  template <class T>
  CKPY_INLINE void write(Slot slot, V values) const {
    store<T>(address(slot), values, count);
  }

  // Asks early for the slots from `begin` to `end`, some columns further on.
  CKPY_INLINE void prefetch(Slot begin, Slot end, int64_t columns) const {
    CKPY_UNROLL
    for (int slot = begin; slot < end; ++slot) {
      const int64_t item_bytes = Op::kTensors[slot].item_bytes;
      if (item_bytes == 0) continue;
      cpu::prefetch(block.data[slot], row * block.pitch[slot] + (column + columns) * item_bytes);
    }
  }

  CKPY_INLINE void prefetch_inputs() const { prefetch(kInput, kOutput, kLead<Op>); }

  CKPY_INLINE void prefetch_outputs() const { prefetch(kOutput, kSlotCount, kOutputLead<Op>); }

  CKPY_INLINE uint32_t read_mask() const {
    const int64_t bit = block.bit + row * block.bit_pitch + column;
    const uint8_t* bytes = block.mask + (bit >> 3);
    const int skipped = bit & 7, end = skipped + lanes_in<V>(count);
    uint32_t bits = bytes[0];
    if (end > 8) bits |= uint32_t(bytes[1]) << 8;
    if (end > 16) bits |= uint32_t(bytes[2]) << 16;
    return bits >> skipped;
  }

  // Keeps the earlier bits of the first byte and clears the later ones of the last. So a thread
  // must write in rising order, from the start of a byte.
  CKPY_INLINE void write_mask(uint32_t bits) const {
    const int64_t bit = block.bit + row * block.bit_pitch + column;
    uint8_t* bytes = block.mask + (bit >> 3);
    const int skipped = bit & 7, end = skipped + lanes_in<V>(count);
    bits &= (1u << lanes_in<V>(count)) - 1;
    if (skipped != 0) bits = bits << skipped | (bytes[0] & ((1u << skipped) - 1));
    bytes[0] = uint8_t(bits);
    if (end > 8) bytes[1] = uint8_t(bits >> 8);
    if (end > 16) bytes[2] = uint8_t(bits >> 16);
  }
};

template <class Op, class Count = Whole>
CKPY_INLINE Access<Op, Count> access(const Block& block, int64_t row, int64_t column,
                                     Count count = {}) {
  return {block, row, column, count};
}

}  // namespace ckpy::cpu
