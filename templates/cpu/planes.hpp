// The family whose contiguous axis is reduced: NCHW, and long rows. All lanes share a channel.
#pragma once

#include "cpu/driver.hpp"
#include "cpu/runs.hpp"

namespace ckpy::cpu {

// How far ahead of a contiguous stream to prefetch.
inline constexpr int64_t kLeadBytes = 2048;

template <class Op>
inline constexpr int64_t kLead = kLeadBytes / Op::kTensors[kInput].item_bytes;

// Joins neighbouring lanes: those of `a` fill the lower half, and those of `b` the upper.
template <class Op, class Run>
CKPY_INLINE Run join_neighbours(const Op& op, const Run& a, const Run& b) {
  return op.join(Run::from([&](int k) CKPY_LAMBDA { return every_second<0>(a[k], b[k]); }),
                 Run::from([&](int k) CKPY_LAMBDA { return every_second<1>(a[k], b[k]); }));
}

// The anchor of a run along a row, in every lane.
template <class Op>
CKPY_INLINE typename Op::V anchor_of_row(const Block<Op>& row, int64_t length) {
  using V = typename Op::V;
  using X = typename Op::X;
  const V first = broadcast<V>(Lane<V>(widen(load_element<X>(row.data[kInput]))));
  if constexpr (Op::kCenters) {
    // Taken about the first value, so that a constant channel comes out exact.
    if (length >= kLanes<V>) {
      return first + sum_of_lanes(load<X, V>(row.data[kInput]) - first) * (Lane<V>(1) / kLanes<V>);
    }
  }
  return first;
}

// Adds the columns of a row from `column` on, one vector at a time.
template <class Op, class Run>
CKPY_INLINE void add_row(const Op& op, Run& run, const Block<Op>& row, int64_t column,
                         int64_t length, int64_t first_slot) {
  using V = typename Op::V;
  Integers<V> slots = lane_numbers<V>() + int(first_slot + column);
  CKPY_NO_UNROLL
  for (; column + kLanes<V> <= length; column += kLanes<V>, slots += kLanes<V>) {
    const auto at = access(row, column, Whole{});
    at.prefetch(kOutput, 0, kLead<Op>);
    op.take(run, at, slots);
  }
  if (column == length) return;
  const int count = int(length - column);
  const auto at = access(row, column, count);
  at.prefetch(kOutput, 0, kLead<Op>);
  Run all = run;
  op.take(all, at, slots);
  run = Run::from([&](int k) CKPY_LAMBDA { return lane_numbers<V>() < count ? all[k] : run[k]; });
}

// `kChains` runs go side by side, to hide the latency of an addition.
template <class Op, int kChains>
struct PlaneKernels {
  using V = typename Op::V;
  using State = typename Op::State;
  static constexpr int kStep = kChains * kLanes<V>;

  // Merges a block of one channel into its state. Its indices run on from `index`, row-major.
  CKPY_OUT_OF_LINE static void accumulate(const Op& shared_op, const Block<Op>& block, int64_t rows,
                                          int64_t length, int64_t index, State& state) {
    const Op op = shared_op;
    const int64_t vectors = ceil_div<int64_t>(length, kLanes<V>);
    for (int64_t row = 0, column = 0; row < rows;) {
      int64_t room = kRunLength;
      V anchor = anchor_of_row(block.at(row, column), length - column);
      if constexpr (Op::kCenters) {
        // A run is never many times longer than the sample that its center comes from.
        if (state.count != 0) anchor = broadcast<V>(Lane<V>(state.mean));
        room = smaller(room, 16 + int64_t(state.count));
      }
      const bool whole_rows = column == 0 && vectors <= room;
      const int64_t run_rows = whole_rows ? smaller(rows - row, divide(room, vectors)) : 1;
      const int64_t columns = smaller(length - column, room * kLanes<V>);
      const auto of_state = [&](auto get) CKPY_LAMBDA { return broadcast<V>(get(state)); };
      const auto run = add_rows(op, op.open(of_state, anchor), block.at(row, column), run_rows, columns);
      const auto index_of = [&](int64_t slot) CKPY_LAMBDA { return index + slot; };
      state = op.merge(state, op.close(run, 0, run_rows * columns, index_of));
      index += run_rows * columns;
      column += columns;
      if (column == length) row += run_rows, column = 0;
    }
  }

  // Leaves the whole in the first lane.
  template <class Run>
  CKPY_INLINE static Run add_rows(const Op& op, const Run& opened, Block<Op> row, int64_t rows,
                                  int64_t length) {
    auto runs = Fields<Run, kChains>::from([&](int) CKPY_LAMBDA { return opened; });
    for (int64_t done = 0; done < rows; ++done) {
      const Block<Op> line = row.at(done, 0);
      int64_t column = 0;
      if constexpr (kChains > 1) {
        Integers<V> slots = lane_numbers<V>() + int(done * length);
        while (column + kStep <= length) {
          CKPY_UNROLL
          for (int chain = 0; chain < kChains; ++chain, column += kLanes<V>, slots += kLanes<V>) {
            const auto at = access(line, column, Whole{});
            at.prefetch(kOutput, 0, kLead<Op>);
            op.take(runs[chain], at, slots);
          }
        }
      }
      add_row(op, runs[0], line, column, length, done * length);
    }
    Run run = runs[0];
    CKPY_UNROLL
    for (int chain = 1; chain < kChains; ++chain) run = op.join(run, runs[chain]);
    CKPY_NO_UNROLL
    for (int lanes = kLanes<V>; lanes > 1; lanes /= 2) run = join_neighbours(op, run, run);
    return run;
  }
};

// The second pass over `planes` adjacent stretches of `length`, each of the next channel.
template <class Op>
CKPY_OUT_OF_LINE void apply_planes(const Op& shared_op, const Block<Op>& block, int64_t planes,
                                   int64_t length, Table<Lane<typename Op::V>> table,
                                   int64_t channel) {
  using V = typename Op::V;
  const Op op = shared_op;
  Block<Op> line = block;
  for (int64_t plane = 0; plane < planes; ++plane, line = line.at(0, length)) {
    const auto coefficients = Fields<V, Op::kCoefficients>::from(
        [&](int k) CKPY_LAMBDA { return broadcast<V>(*table.at(k, channel + plane)); });
    for_each_vector<V>(length, [&](int64_t column, auto count) CKPY_LAMBDA {
      const auto at = access(line, column, count);
      at.prefetch(kSlotCount, 0, kLead<Op>);
      op.apply(at, coefficients);
    });
  }
}

template <class Op, int kChains>
class Planes final : public Family<Op> {
 public:
  explicit Planes(const Launch& launch)
      : Family<Op>(launch, launch.args.count, launch.args.channels),
        form_(launch.args.form),
        op_(launch.args),
        all_(Block<Op>::dense(launch.args, form_.outer_stride)) {}

  void accumulate(Range channels, Range along, typename Op::State* states) const override {
    if constexpr (Op::kAccumulates) {
      const auto add = [&](int64_t row, int64_t column, int64_t rows, int64_t columns) {
        for (int64_t channel = channels.begin; channel < channels.end; ++channel) {
          PlaneKernels<Op, kChains>::accumulate(op_, all_.at(row, channel * form_.inner + column),
                                                rows, columns, row * form_.inner + column,
                                                states[channel - channels.begin]);
        }
      };
      for_each_rectangle(along, form_.inner, form_.outer, add);
    }
  }

  void apply(Range elements, Table<Lane<typename Op::V>> table) const override {
    if constexpr (Op::kApplies) {
      const auto write = [&](int64_t plane, int64_t column, int64_t planes, int64_t columns) {
        const int64_t channel = plane - divide(plane, form_.channels) * form_.channels;
        apply_planes(op_, all_.at(0, plane * form_.inner + column), planes, columns, table, channel);
      };
      for_each_rectangle(elements, form_.inner, form_.channels, write);
    }
  }

 private:
  const Form& form_;
  const Op op_;
  const Block<Op> all_;
};

}  // namespace ckpy::cpu
