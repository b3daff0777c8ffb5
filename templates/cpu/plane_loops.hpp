// The loops along a contiguous reduced axis: NCHW, and long rows. All lanes share a channel.
#pragma once

#include "cpu/channel_loops.hpp"

namespace ckpy::cpu {

// Joins neighbouring lanes: those of `a` fill the lower half, and those of `b` the upper.
template <class Op, class Run>
CKPY_INLINE Run join_neighbours(const Op& op, const Run& a, const Run& b) {
  return op.join(Run::from([&](int k) CKPY_LAMBDA { return every_second<0>(a[k], b[k]); }),
                 Run::from([&](int k) CKPY_LAMBDA { return every_second<1>(a[k], b[k]); }));
}

// The anchor, in every lane, of a run over the `length` elements at `x`.
template <class Op>
CKPY_INLINE typename Op::V anchor_of_row(const char* x, int64_t length) {
  using V = typename Op::V;
  using X = typename Op::X;
  const V first = broadcast<V>(Lane<V>(widen(load_element<X>(x))));
  if constexpr (Op::kCenters) {
    // Taken about the first value, so that a constant channel comes out exact.
    if (length >= kLanes<V>) {
      return first + sum_of_lanes(load<X, V>(x) - first) * (Lane<V>(1) / kLanes<V>);
    }
  }
  return first;
}

// Adds a row from `column` on, one vector at a time.
template <class Op, class Run, class Slots>
CKPY_INLINE void add_row(const Op& op, Run& run, const Block& block, int64_t row, int64_t column,
                         Slots slots) {
  using V = typename Op::V;
  CKPY_NO_UNROLL
  for (; column + kLanes<V> <= block.columns; column += kLanes<V>, slots += kLanes<V>) {
    const auto at = access<Op>(block, row, column);
    at.prefetch_inputs();
    op.take(run, at, slots);
  }
  const int rest = int(uint64_t(block.columns) % kLanes<V>);
  if (rest == 0) return;
  const auto at = access<Op>(block, row, column, rest);
  at.prefetch_inputs();
  Run all = run;
  op.take(all, at, slots);
  run = Run::from([&](int k) CKPY_LAMBDA { return lane_numbers<V>() < rest ? all[k] : run[k]; });
}

// Adds a block to a run, and leaves the whole in its first lane. Along long rows `kChains` runs go
// side by side, to hide the latency of an addition.
template <int kChains, class Op, class Run>
CKPY_INLINE Run add_rows(const Op& op, Run run, const Block& block) {
  using V = typename Op::V;
  constexpr int kStep = kChains * kLanes<V>;
  const int64_t chained =
      kChains > 1 && block.columns >= 4 * kStep ? block.columns / kStep * kStep : 0;
  const Run opened = run;
  for (int64_t row = 0; row < block.rows; ++row) {
    Integers<V> slots = lane_numbers<V>() + int(row * block.columns);
    if (chained != 0) {
      auto runs = Fields<Run, kChains>::from([&](int k) CKPY_LAMBDA { return k ? opened : run; });
      for (int64_t column = 0; column < chained; column += kStep) {
        runs.for_each([&](Run& chain, int k) CKPY_LAMBDA {
          const auto at = access<Op>(block, row, column + k * kLanes<V>);
          at.prefetch_inputs();
          op.take(chain, at, slots);
          slots += kLanes<V>;
        });
      }
      runs.for_each([&](Run& chain, int k) CKPY_LAMBDA { run = k ? op.join(run, chain) : chain; });
    }
    add_row(op, run, block, row, chained, slots);
  }
  CKPY_NO_UNROLL
  for (int lanes = kLanes<V>; lanes > 1; lanes /= 2) run = join_neighbours(op, run, run);
  return run;
}

template <class Op, int kChains>
void accumulate_plane(const Args& args, const Block& block, int64_t index, StateRoom* room) {
  using V = typename Op::V;
  const Op op(args);
  const int64_t vectors = ceil_div<int64_t>(block.columns, kLanes<V>);
  for (int64_t row = 0, column = 0; row < block.rows;) {
    const auto state = state_in<Op>(*room);
    Block piece = block;
    piece.move(Op::kTensors, row, column);
    int64_t limit = kRunLength;
    V anchor = anchor_of_row<Op>(piece.data[kInput], block.columns - column);
    if constexpr (Op::kCenters) {
      // A run is never many times longer than the sample that its center comes from.
      if (state.count != 0) anchor = broadcast<V>(Lane<V>(state.mean));
      limit = smaller(limit, 16 + int64_t(state.count));
    }
    piece.rows = column == 0 && vectors <= limit ? block.rows - row : 1;
    if (piece.rows > 1 && piece.rows * vectors > limit) piece.rows = divide(limit, vectors);
    piece.columns = smaller(block.columns - column, limit * kLanes<V>);

    const auto of_state = [&](auto get) CKPY_LAMBDA { return broadcast<V>(get(state)); };
    const auto index_of = [&](int64_t slot) CKPY_LAMBDA { return index + slot; };
    const auto run = add_rows<kChains>(op, op.open(of_state, anchor), piece);
    merge_into(op, *room, op.close(run, 0, piece.rows * piece.columns, index_of));
    index += piece.rows * piece.columns;
    column += piece.columns;
    if (column == block.columns) row += piece.rows, column = 0;
  }
}

// Vectors run on across the planes' borders, so there may be several planes only if each is at
// least a vector long.
template <class Op>
void apply_planes(const Args& args, const Block& planes, Table table, int64_t channel) {
  using V = typename Op::V;
  using Coefficients = Fields<V, Op::kCoefficients>;
  const Op op(args);
  const Block block = planes;  // a copy, which no store can change
  const auto look_up = [&]() CKPY_LAMBDA {
    return Coefficients::from(
        [&](int k) CKPY_LAMBDA { return broadcast<V>(*table.at<Lane<V>>(k, channel)); });
  };
  int64_t column = 0;
  const auto write = [&](auto count, const Coefficients& coefficients) CKPY_LAMBDA {
    const auto at = access<Op>(block, 0, column, count);
    at.prefetch_inputs();
    at.prefetch_outputs();
    op.apply(at, coefficients);
    column += kLanes<V>;
  };
  Coefficients own = look_up();
  for (int64_t end = block.columns;; end += block.columns) {
    CKPY_NO_UNROLL
    while (column + kLanes<V> <= end) write(Whole{}, own);
    const int rest = int(end - column);
    if (end == block.rows * block.columns) return rest == 0 ? void() : write(rest, own);
    const Coefficients last = own;
    ++channel;
    own = look_up();
    write(Whole{}, Coefficients::from([&](int k) CKPY_LAMBDA {
            return lane_numbers<V>() < rest ? last[k] : own[k];
          }));
  }
}

template <class Op, int kChains>
constexpr void add_plane_loops(Kernels& kernels) {
  if constexpr (Op::kAccumulates) kernels.accumulate_plane = accumulate_plane<Op, kChains>;
  if constexpr (Op::kApplies) kernels.apply_planes = apply_planes<Op>;
}

}  // namespace ckpy::cpu
