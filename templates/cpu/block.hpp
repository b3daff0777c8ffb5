// Where a microkernel finds its data: contiguous lines of each full-size tensor.
#pragma once

#include "common/launch.hpp"
#include "cpu/elements.hpp"

namespace ckpy::cpu {

// An operation has up to four tensors shaped like x.
enum Slot { kInput, kSecondInput, kOutput, kSecondOutput, kSlotCount };

struct Tensor {
  int role;
  int64_t item_bytes;  // 0 for an unused slot
};

struct Range {
  int64_t begin, end;

  CKPY_INLINE int64_t size() const { return end - begin; }
};

// Rows that are contiguous in each tensor. `Op::kTensors` says what the slots hold.
template <class Op>
struct Block {
  char* data[kSlotCount];     // null where absent
  int64_t pitch[kSlotCount];  // bytes from row to row
  uint8_t* mask;
  int64_t bit, bit_pitch;

  // For tensors that share x's layout.
  CKPY_INLINE static Block dense(const Args& args, int64_t row_stride) {
    Block block;
    CKPY_UNROLL
    for (int slot = 0; slot < kSlotCount; ++slot) {
      const Tensor tensor = Op::kTensors[slot];
      block.data[slot] = tensor.item_bytes != 0 ? args.data[tensor.role] : nullptr;
      block.pitch[slot] = row_stride * tensor.item_bytes;
    }
    block.mask = args.pointer<uint8_t>(CKPY_MASK);
    block.bit = 0;
    block.bit_pitch = row_stride;
    return block;
  }

  CKPY_INLINE Block at(int64_t row, int64_t column) const {
    Block moved = *this;
    CKPY_UNROLL
    for (int slot = 0; slot < kSlotCount; ++slot) {
      const int64_t item_bytes = Op::kTensors[slot].item_bytes;
      if (item_bytes == 0 || (slot >= kOutput && data[slot] == nullptr)) continue;
      moved.data[slot] += row * pitch[slot] + column * item_bytes;
    }
    moved.bit += row * bit_pitch + column;
    return moved;
  }
};

// One vector's worth of a block's first row.
template <class Op, class Count>
struct Access {
  using V = typename Op::V;
  const Block<Op>& block;
  int64_t column;
  Count count;

  CKPY_INLINE bool has(Slot slot) const { return block.data[slot] != nullptr; }

  template <class T>
  CKPY_INLINE V read(Slot slot) const {
    return load<T, V>(block.data[slot] + column * int64_t(sizeof(T)), count);
  }

  template <class T>
  CKPY_INLINE void write(Slot slot, V values) const {
    store<T>(block.data[slot] + column * int64_t(sizeof(T)), values, count);
  }

  // Asks early for the slots before `end`, some rows and columns further on.
  CKPY_INLINE void prefetch(Slot end, int64_t rows, int64_t columns) const {
    CKPY_UNROLL
    for (int slot = 0; slot < end; ++slot) {
      const int64_t item_bytes = Op::kTensors[slot].item_bytes;
      if (item_bytes == 0) continue;
      const int64_t ahead = rows * block.pitch[slot] + (column + columns) * item_bytes;
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(block.data[slot]) + ahead), 0, 2);
    }
  }

  CKPY_INLINE uint32_t read_mask() const {
    const int64_t bit = block.bit + column;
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
    const int64_t bit = block.bit + column;
    uint8_t* bytes = block.mask + (bit >> 3);
    const int skipped = bit & 7, end = skipped + lanes_in<V>(count);
    bits &= (1u << lanes_in<V>(count)) - 1;
    if (skipped != 0) bits = bits << skipped | (bytes[0] & ((1u << skipped) - 1));
    bytes[0] = uint8_t(bits);
    if (end > 8) bytes[1] = uint8_t(bits >> 8);
    if (end > 16) bytes[2] = uint8_t(bits >> 16);
  }
};

template <class Op, class Count>
CKPY_INLINE Access<Op, Count> access(const Block<Op>& block, int64_t column, Count count) {
  return {block, column, count};
}

// The second pass's coefficients, one array for each. An entry is a channel, or a column.
template <class Value>
struct Table {
  Value* data;
  int64_t pitch;
  int64_t first;  // the entry that `data` starts at

  CKPY_INLINE Value* at(int coefficient, int64_t entry) const {
    return data + coefficient * pitch + (entry - first);
  }
};

// Cuts positions among rows of `length` into rectangles: a row's end, whole rows, a row's start.
// None crosses a multiple of `row_limit`. Calls `visit(row, column, rows, columns)`.
template <class Visit>
CKPY_INLINE void for_each_rectangle(Range range, int64_t length, int64_t row_limit, Visit visit) {
  while (range.begin < range.end) {
    const int64_t row = range.begin < length ? 0 : divide(range.begin, length);
    const int64_t column = range.begin - row * length;
    const int64_t columns = smaller(length - column, range.size());
    int64_t rows = 1;
    if (columns == length && range.size() >= 2 * length) {
      rows = smaller(divide(range.size(), length), row_limit - row % row_limit);
    }
    visit(row, column, rows, columns);
    range.begin += rows * columns;
  }
}

}  // namespace ckpy::cpu
