// The family whose contiguous axis is kept: NHWC, and tiny planes. Each lane has its own column.
#pragma once

#include "cpu/planes.hpp"

namespace ckpy::cpu {

// Which channel a column belongs to. A row is `fold` rows of the tensor side by side, and in each
// of them a channel has `inner` adjacent columns.
struct ColumnMap {
  int64_t channels, inner, fold;

  // Walks along a row. `index` is the column's reduction index, from the row's first.
  struct Walk {
    int64_t channel = 0, within = 0, index = 0;
  };

  CKPY_INLINE void step(Walk& walk) const {
    ++walk.index;
    if (++walk.within < inner) return;
    walk.within = 0;
    if (++walk.channel < channels) {
      walk.index -= inner;
    } else {
      walk.channel = 0;
    }
  }
};

// A tile is `kRows` rows of one vector. Its run waits in the cache while the tiles beside it go.
template <class Op, int kRows>
struct ColumnKernels {
  using V = typename Op::V;
  using State = typename Op::State;
  using Run = typename Op::Run;

  // Merges a block into its channels' states. Its indices run on from `index`.
  CKPY_OUT_OF_LINE static void accumulate(const Op& op, const Block<Op>& block, int64_t rows,
                                          int64_t width, ColumnMap map, int64_t index,
                                          State* states) {
    Run runs[kCpuGroupLimit / kLanes<V>];
    const int64_t indices_per_row = map.fold * map.inner;
    for (int64_t row = 0; row < rows; row += kRunLength) {
      const int64_t run_rows = smaller(kRunLength, rows - row);
      add_rows(op, block.at(row, 0), run_rows, width, map, states, runs);
      ColumnMap::Walk walk;
      for (int64_t column = 0; column < width; ++column, map.step(walk)) {
        const auto index_of = [&](int64_t slot) CKPY_LAMBDA {
          return index + (row + slot) * indices_per_row + walk.index;
        };
        const Run& run = runs[uint64_t(column) / kLanes<V>];
        const State closed = op.close(run, uint64_t(column) % kLanes<V>, run_rows, index_of);
        states[walk.channel] = op.merge(states[walk.channel], closed);
      }
    }
  }

  // One run for each column.
  CKPY_OUT_OF_LINE static void add_rows(const Op& shared_op, const Block<Op>& shared_block,
                                        int64_t rows, int64_t width, ColumnMap map,
                                        const State* states, Run* runs) {
    const Op op = shared_op;
    const Block<Op> block = shared_block;
    open(op, block, smaller<int64_t>(rows, 8), width, map, states, runs);
    const int64_t row_bytes = width * Op::kTensors[kInput].item_bytes;
    const int64_t lead = kRows * ceil_div(kLeadBytes, kRows * row_bytes);
    for (int64_t top = 0; top < rows; top += kRows) {
      const int64_t height = smaller<int64_t>(kRows, rows - top);
      for_each_vector<V>(width, [&](int64_t column, auto count) CKPY_LAMBDA {
        Run run = runs[uint64_t(column) / kLanes<V>];
        Integers<V> slots = broadcast<Integers<V>>(int(top));
        const auto take = [&](int64_t row) CKPY_LAMBDA {
          const Block<Op> line = block.at(top + row, 0);
          const auto at = access(line, column, count);
          at.prefetch(kOutput, lead, 0);
          op.take(run, at, slots);
          slots += 1;
        };
        CKPY_NO_UNROLL
        for (int64_t row = 0; row < height; ++row) take(row);
        runs[uint64_t(column) / kLanes<V>] = run;
      });
    }
  }

  CKPY_INLINE static void open(const Op& op, const Block<Op>& block, int64_t sample, int64_t width,
                               ColumnMap map, const State* states, Run* runs) {
    using X = typename Op::X;
    ColumnMap::Walk walk;
    for (int64_t column = 0; column < width; column += kLanes<V>) {
      const int count = int(smaller<int64_t>(kLanes<V>, width - column));
      const auto read = [&](int64_t row) CKPY_LAMBDA {
        const char* address = block.at(row, column).data[kInput];
        return count == kLanes<V> ? load<X, V>(address) : load<X, V>(address, count);
      };
      V anchor = read(0);
      if constexpr (Op::kCenters) {
        V distances{};
        for (int64_t row = 1; row < sample; ++row) distances += read(row) - anchor;
        anchor += distances * (1 / Lane<V>(sample));
      }
      int64_t channels[kLanes<V>];
      if constexpr (Op::kOpensFromState) {
        for (int lane = 0; lane < kLanes<V>; ++lane, map.step(walk)) channels[lane] = walk.channel;
      }
      const auto of_state = [&](auto get) CKPY_LAMBDA {
        Lane<V> values[kLanes<V>];
        for (int lane = 0; lane < kLanes<V>; ++lane) values[lane] = get(states[channels[lane]]);
        return load<Lane<V>, V>(values);
      };
      *runs++ = op.open(of_state, anchor);
    }
  }
};

// The second pass over `rows` adjacent stretches of `width`, which share their coefficients.
template <class Op>
CKPY_OUT_OF_LINE void apply_columns(const Op& shared_op, const Block<Op>& block, int64_t rows,
                                    int64_t width, Table<Lane<typename Op::V>> table,
                                    int64_t entry) {
  using V = typename Op::V;
  const Op op = shared_op;
  Block<Op> line = block;
  for (int64_t row = 0; row < rows; ++row, line = line.at(0, width)) {
    for_each_vector<V>(width, [&](int64_t column, auto count) CKPY_LAMBDA {
      const auto at = access(line, column, count);
      at.prefetch(kSlotCount, 0, kLead<Op>);
      op.apply(at, Fields<V, Op::kCoefficients>::from([&](int k) CKPY_LAMBDA {
                 return load<Lane<V>, V>(table.at(k, entry) + column, count);
               }));
    });
  }
}

template <class Op, int kRows>
class Columns final : public Family<Op> {
 public:
  using V = typename Op::V;

  explicit Columns(const Launch& launch)
      : Family<Op>(launch, launch.args.form.outer, launch.args.form.channels),
        form_(launch.args.form),
        fold_(launch.cpu.fold),
        op_(launch.args) {}

  void accumulate(Range channels, Range along, typename Op::State* states) const override {
    if constexpr (Op::kAccumulates) {
      // Only whole rows follow one another in memory.
      const int64_t fold = channels.size() == form_.channels ? fold_ : 1;
      const ColumnMap map{channels.size(), form_.inner, fold};
      const auto add = [&](int64_t row, int64_t rows, int64_t folded) {
        if (rows == 0 || folded == 0) return;
        ColumnKernels<Op, kRows>::accumulate(op_, block(channels.begin, row, fold), rows,
                                             folded * channels.size() * form_.inner, map,
                                             row * form_.inner, states);
      };
      const int64_t rows = divide(along.size(), fold), spare = along.size() - rows * fold;
      add(along.begin, rows, fold);
      add(along.end - spare, 1, spare);
    }
  }

  bool reduce_directly(Range channels) const override {
    if constexpr (!Op::kApplies) {
      if (form_.outer <= kRunLength && form_.inner == 1 && fold_ == 1) {
        typename Op::Run runs[kCpuGroupLimit / kLanes<V>];
        ColumnKernels<Op, kRows>::add_rows(op_, block(channels.begin, 0, 1), form_.outer,
                                           channels.size(), {}, nullptr, runs);
        for (int64_t done = 0; done < channels.size(); done += kLanes<V>) {
          write_lanes(op_, this->launch.args, channels.begin + done, runs[done / kLanes<V>],
                      int(smaller<int64_t>(kLanes<V>, channels.size() - done)));
        }
        return true;
      }
    }
    return false;
  }

  void apply(Range elements, Table<Lane<V>> table) const override {
    if constexpr (Op::kApplies) {
      const int64_t width = fold_ * form_.channels * form_.inner;
      const Block<Op> all = Block<Op>::dense(this->launch.args, 0);
      const auto write = [&](int64_t row, int64_t column, int64_t rows, int64_t columns) {
        apply_columns(op_, all.at(0, row * width + column), rows, columns, table, column);
      };
      for_each_rectangle(elements, width, form_.outer, write);
    }
  }

 private:
  CKPY_INLINE Block<Op> block(int64_t channel, int64_t row, int64_t fold) const {
    const int64_t batch = form_.batches == 1 ? 0 : divide(channel, form_.channels);
    const int64_t start = batch * form_.batch_stride + row * form_.outer_stride +
                          (channel - batch * form_.channels) * form_.inner;
    return Block<Op>::dense(this->launch.args, fold * form_.outer_stride).at(0, start);
  }

  const Form& form_;
  const int64_t fold_;
  const Op op_;
};

}  // namespace ckpy::cpu
