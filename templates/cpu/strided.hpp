// The family that takes anything. It walks the nest, copies to the stack whatever is not
// contiguous along the innermost loop, and hands that to the kernels of planes or columns.
#pragma once

#include "cpu/columns.hpp"

namespace ckpy::cpu {

// An array's strides, in bytes.
struct Steps {
  int64_t row, column;
};

template <int64_t kItemBytes>
CKPY_OUT_OF_LINE void copy_elements(char* to, Steps to_steps, const char* from, Steps from_steps,
                                    int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows; ++row) {
    char* target = to + row * to_steps.row;
    const char* source = from + row * from_steps.row;
#pragma GCC unroll 4
    for (int64_t column = 0; column < columns; ++column) {
      __builtin_memcpy(target + column * to_steps.column, source + column * from_steps.column,
                       kItemBytes);
    }
  }
}

// The innermost loop, and the innermost reduced loop outside it.
struct InnerLoops {
  static constexpr Nest::Loop kOnce = {1, 0, {}};
  const Nest::Loop* line = &kOnce;
  const Nest::Loop* rows = &kOnce;
  int64_t row_elements = 0;  // how far one of those rows moves in memory order

  explicit InnerLoops(const Nest& nest) {
    if (nest.rank > 0) line = &nest.loops[nest.rank - 1];
    int64_t elements = line->size;
    for (int depth = nest.rank - 2; depth >= 0; elements *= nest.loops[depth--].size) {
      if (nest.loops[depth].kept) continue;
      rows = &nest.loops[depth];
      row_elements = elements;
      break;
    }
  }
};

// The place in memory order, and so in the mask, of one value of one channel.
inline int64_t element_number(const Nest& nest, int64_t channel, int64_t index) {
  int64_t number = 0, weight = 1;
  for (int depth = nest.rank - 1; depth >= 0; weight *= nest.loops[depth--].size) {
    int64_t& rest = nest.loops[depth].kept ? channel : index;
    number += rest % nest.loops[depth].size * weight;
    rest /= nest.loops[depth].size;
  }
  return number;
}

template <class Op, int kRows, int kChains>
class Strided final : public Family<Op> {
 public:
  explicit Strided(const Launch& launch) : Strided(launch, InnerLoops(*launch.nest)) {}

  void accumulate(Range channels, Range along, typename Op::State* states) const override {
    if constexpr (Op::kAccumulates) {
      Buffers<kOutput, kBlockElements> buffers;
      if (loops_.line->kept) return accumulate_columns(channels, along, states, buffers);
      for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
        accumulate_plane(channel, along, states[channel - channels.begin], buffers);
      }
    }
  }

  void apply(Range elements, Table<Lane<typename Op::V>> table) const override {
    if constexpr (Op::kApplies) {
      Buffers<kSlotCount, kLineElements> buffers;
      const int64_t length = loops_.line->size;
      for (int64_t element = elements.begin, columns; element < elements.end; element += columns) {
        columns = smaller(length - element % length, elements.end - element);
        columns = smaller(columns, kLineElements);
        Offsets at{};
        const int64_t channel = advance<Loops::kAll>(*this->nest, element, at);
        const Block<Op> home = locate(at, element), block = gather(home, 1, columns, buffers);
        if (loops_.line->kept) {
          apply_columns(op_, block, 1, columns, table, channel);
        } else {
          apply_planes(op_, block, 1, columns, table, channel);
        }
        scatter<kOutput>(home, block, columns);
        scatter<kSecondOutput>(home, block, columns);
      }
    }
  }

 private:
  static constexpr int64_t kBlockElements = 4096, kLineElements = 1024;

  template <int kSlots, int64_t kElements>
  struct Buffers {
    static constexpr int kCount = kSlots;
    alignas(64) char of[kSlots][kElements * sizeof(f64)];
  };

  Strided(const Launch& launch, InnerLoops loops)
      : Family<Op>(launch, launch.args.count,
                   loops.line->kept ? loops.line->size : launch.args.channels, launch.nest),
        loops_(loops),
        op_(launch.args) {}

  template <class Room>
  void accumulate_columns(Range channels, Range along, typename Op::State* states,
                          Room& buffers) const {
    const int64_t width = channels.size(), height = loops_.rows->size;
    const int64_t most = copies_inputs() ? kBlockElements / width : height;
    for (int64_t index = along.begin, rows; index < along.end; index += rows) {
      rows = smaller(smaller(height - index % height, along.end - index), most);
      const Block<Op> block = gather(locate(channels.begin, index), rows, width, buffers);
      ColumnKernels<Op, kRows>::accumulate(op_, block, rows, width, {width, 1, 1}, index, states);
    }
  }

  template <class Room>
  void accumulate_plane(int64_t channel, Range along, typename Op::State& state,
                        Room& buffers) const {
    const int64_t length = loops_.line->size;
    while (along.begin < along.end) {
      const Range piece{along.begin, smaller(along.end, along.begin + kBlockElements)};
      const auto add = [&](int64_t row, int64_t column, int64_t rows, int64_t columns) {
        const int64_t index = row * length + column;
        const Block<Op> block = gather(locate(channel, index), rows, columns, buffers);
        PlaneKernels<Op, kChains>::accumulate(op_, block, rows, columns, index, state);
      };
      for_each_rectangle(piece, length, loops_.rows->size, add);
      along.begin = piece.end;
    }
  }

  CKPY_INLINE int64_t column_step(int slot) const {
    return loops_.line->stride[Op::kTensors[slot].role];
  }

  CKPY_INLINE bool is_scattered(int slot) const {
    const int64_t item_bytes = Op::kTensors[slot].item_bytes;
    return item_bytes != 0 && column_step(slot) != item_bytes;
  }

  bool copies_inputs() const { return is_scattered(kInput) || is_scattered(kSecondInput); }

  CKPY_OUT_OF_LINE Block<Op> locate(int64_t channel, int64_t index) const {
    Offsets at{};
    advance<Loops::kKept>(*this->nest, channel, at);
    advance<Loops::kReduced>(*this->nest, index, at);
    const bool has_mask = Op::kApplies && this->launch.args.has(CKPY_MASK);
    return locate(at, has_mask ? element_number(*this->nest, channel, index) : 0);
  }

  // Its rows are not yet contiguous.
  CKPY_INLINE Block<Op> locate(const Offsets& at, int64_t element) const {
    Block<Op> block = Block<Op>::dense(this->launch.args, loops_.row_elements);
    block.bit = element;
    CKPY_UNROLL
    for (int slot = 0; slot < kSlotCount; ++slot) {
      if (Op::kTensors[slot].item_bytes == 0 || block.data[slot] == nullptr) continue;
      block.data[slot] += at.of[Op::kTensors[slot].role];
      block.pitch[slot] = loops_.rows->stride[Op::kTensors[slot].role];
    }
    return block;
  }

  template <class Room>
  CKPY_INLINE Block<Op> gather(Block<Op> block, int64_t rows, int64_t columns, Room& room) const {
    gather<kInput>(block, rows, columns, room.of[kInput]);
    gather<kSecondInput>(block, rows, columns, room.of[kSecondInput]);
    for (int slot = kOutput; slot < Room::kCount; ++slot) {
      if (block.data[slot] != nullptr && is_scattered(slot)) block.data[slot] = room.of[slot];
    }
    return block;
  }

  template <Slot kSlot>
  CKPY_INLINE void gather(Block<Op>& block, int64_t rows, int64_t columns, char* buffer) const {
    constexpr int64_t kItemBytes = Op::kTensors[kSlot].item_bytes;
    if (!is_scattered(kSlot)) return;
    const bool broadcast = block.pitch[kSlot] == 0;  // one row then serves for all
    const int64_t pitch = broadcast ? 0 : columns * kItemBytes;
    copy_elements<kItemBytes>(buffer, {pitch, kItemBytes}, block.data[kSlot],
                              {block.pitch[kSlot], column_step(kSlot)}, broadcast ? 1 : rows,
                              columns);
    block.data[kSlot] = buffer;
    block.pitch[kSlot] = pitch;
  }

  template <Slot kSlot>
  CKPY_INLINE void scatter(const Block<Op>& home, const Block<Op>& block, int64_t columns) const {
    constexpr int64_t kItemBytes = Op::kTensors[kSlot].item_bytes;
    if (kItemBytes == 0 || home.data[kSlot] == block.data[kSlot]) return;
    copy_elements<kItemBytes>(home.data[kSlot], {0, column_step(kSlot)}, block.data[kSlot],
                              {0, kItemBytes}, 1, columns);
  }

  const InnerLoops loops_;
  const Op op_;
};

}  // namespace ckpy::cpu
