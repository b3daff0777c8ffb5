// The family for short rows. It takes as many rows at once as a vector has lanes and ends with one
// row in each lane, so that no step and no store is spent on a single row.
#pragma once

#include "cpu/planes.hpp"

namespace ckpy::cpu {

template <class Op>
class Narrow final : public Family<Op> {
 public:
  explicit Narrow(const Launch& launch)
      : Family<Op>(launch, launch.args.count, launch.args.channels), op_(launch.args) {}

  bool reduce_directly(Range rows) const override {
    const Op op = op_;
    const Args& args = this->launch.args;
    const int64_t length = args.count;
    const Block<Op> all = Block<Op>::dense(args, length);
    for (int64_t row = rows.begin; row < rows.end; row += kLanes<V>) {
      const int count = int(smaller<int64_t>(kLanes<V>, rows.end - row));
      const Block<Op> block = all.at(row, 0);
      const bool sorts = length <= kLongestSorted && count == kLanes<V>;
      const Run run = sorts ? by_sorting(op, block, int(length)) : by_tree(op, block, count, length);
      write_lanes(op, args, row, run, count);
    }
    return true;
  }

 private:
  using V = typename Op::V;
  using Run = typename Op::Run;
  // Sorting takes a shuffle for each pair of a column and a vector, so it grows as the square.
  static constexpr int kLongestSorted = 6;

  // Loads wide and flat, and picks each column's lanes out of the vectors.
  CKPY_INLINE static Run by_sorting(const Op& op, const Block<Op>& block, int length) {
    V flat[kLongestSorted];
    for (int vector = 0; vector < length; ++vector) {
      const auto at = access(block, vector * kLanes<V>, Whole{});
      at.prefetch(kOutput, 0, kLead<Op>);
      flat[vector] = at.template read<typename Op::X>(kInput);
    }
    const Integers<V> starts = lane_numbers<V>() * length;
    Run run{};
    for (int column = 0; column < length; ++column) {
      const Integers<V> from = starts + column;
      V values = permute(flat[0], from);
      for (int vector = 1; vector < length; ++vector) {
        values = from >= vector * kLanes<V> ? permute(flat[vector], from) : values;
      }
      if (column == 0) run = op.open(nullptr, values);
      op.add(run, values, broadcast<Integers<V>>(column));
    }
    return run;
  }

  // Gives each row a run, and joins them in pairs until each has shrunk to a lane.
  CKPY_INLINE static Run by_tree(const Op& op, const Block<Op>& block, int rows, int64_t length) {
    Run tree[2 * kLanes<V> - 1];
    for (int row = 0; row < kLanes<V>; ++row) {
      const Block<Op> line = block.at(smaller(row, rows - 1), 0);
      Run run = op.open(nullptr, anchor_of_row(line, length));
      add_row(op, run, line, 0, length, 0);
      tree[row] = run;
    }
    for (int pair = 0; pair < kLanes<V> - 1; ++pair) {
      tree[kLanes<V> + pair] = join_neighbours(op, tree[2 * pair], tree[2 * pair + 1]);
    }
    return tree[2 * kLanes<V> - 2];
  }

  const Op op_;
};

}  // namespace ckpy::cpu
