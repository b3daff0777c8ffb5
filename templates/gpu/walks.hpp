// How each layout leads a thread through one split of one slab. A walk has:
//
//   kStates                 the channels that one vector holds
//   first_channel, channels the slab
//   steps, place(step)      this thread's vectors
//   slot_of(channel)        where a table in shared memory keeps a channel of the slab
//   look_up(table, values)  that table's value for each state
//   index(step, element)    the reduction index
//   offsets(channel)        where the per-channel tensors keep a channel of the slab
//   merge(op, states, team) the block's states, as one for each team's leader
#pragma once

#include "gpu/team.hpp"

namespace ckpy {

// A thread's states in shared memory, aligned so that they are written 16 bytes at a time.
template <class State, int kStates>
struct alignas(sizeof(State) * kStates % 16 == 0 ? 16 : alignof(State)) Post {
  State states[kStates];
};

// The rows of one thread.
struct Rows {
  int64_t first;
  int steps;

  CKPY_DEVICE void take_turns(const GpuPass& pass, int split, int line, bool active) {
    first = split * pass.lines.value + line;
    steps = active ? pass.steps + (first < pass.spare_rows) : 0;
  }

  // For the elementwise pass, a split is `pass.steps` steps in a row.
  CKPY_DEVICE void take_piece(const GpuPass& pass, int split, int line, bool active) {
    const int lines = pass.lines.value;
    first = int64_t(split) * (pass.steps * lines) + line;
    const int left = int(smaller<int64_t>(pass.rows - first, pass.steps * lines));
    steps = active ? pass.lines.quotient(left + lines - 1) : 0;
  }
};

// Threads as `lines` rows of `lanes`, where each thread keeps to one vector of columns.
template <int kVector>
struct Lattice : Rows {
  static constexpr int kStates = kVector;
  const GpuPass& pass;
  const int line, lane;
  int64_t first_channel;
  int channels;

  CKPY_DEVICE explicit Lattice(const GpuPass& pass)
      : pass(pass),
        line(pass.lanes.quotient(thread_index())),
        lane(thread_index() - line * pass.lanes.value) {}

  CKPY_DEVICE int channel_of(int state) const {
    const int channel = pass.channels.remainder(pass.inner.quotient(lane * kVector + state));
    return smaller(channel, channels - 1);  // idle lanes too must read something
  }

  // A gap after each vector's worth of channels puts the lanes in different banks.
  CKPY_DEVICE bool has_gaps() const { return kVector > 1 && pass.span == Span::kChannelEach; }
  CKPY_DEVICE int slot_of(uint32_t channel) const {
    return channel + (has_gaps() ? channel / kVector : 0);
  }

  // Idle lanes may get entries that nothing wrote.
  template <class Value>
  CKPY_DEVICE void look_up(const Value* table, Value (&values)[kStates]) const {
    if (kVector > 1 && pass.span == Span::kTwoPlanes) {
      const int first = pass.inner.quotient(lane * kVector);
      const int left = (first + 1) * pass.inner.value - lane * kVector;
      const Value own = table[first], next = table[first + (left < kVector)];
      CKPY_UNROLL
      for (int s = 0; s < kStates; ++s) values[s] = either(s < left, own, next);
      return;
    }
    int slots[kStates];
    CKPY_UNROLL
    for (int s = 0; s < kStates; ++s) slots[s] = lane * (kVector + 1) + s;
    if (!has_gaps()) {
      CKPY_UNROLL
      for (int s = 0; s < kStates; ++s) slots[s] = channel_of(s);
    }
    CKPY_UNROLL
    for (int s = 0; s < kStates; ++s) values[s] = table[slots[s]];
  }

  template <class Op>
  CKPY_DEVICE auto merge(const Op& op, typename Op::State (&states)[kStates], Team team) const {
    using State = typename Op::State;
    using Own = Post<State, kStates>;
    const int lines = pass.lines.value, inner = pass.inner.value, pitch = pass.post_pitch * kStates;
    if (line < lines) shared_array<Own>(0)[line * pass.post_pitch + lane] = bit_cast<Own>(states);
    block_sync();

    // First down each column. A channel is one column, unless planes or folds give it more.
    State* posted = shared_array<State>(0);
    const int channel_columns = pass.fold * inner, columns = channels * channel_columns;
    CKPY_NO_UNROLL
    for (int first = 0; first < columns; first += block_size() >> pass.column_team_shift) {
      const Team down(pass.column_team_shift, columns, first);
      const State state = down.gather<4>(
          op, lines, [&](int index) { return posted[index * pitch + down.channel]; });
      if (channel_columns == 1) return state;
      if (down.leads) posted[lines * pitch + down.channel] = state;
    }
    block_sync();
    return team.gather<2>(op, channel_columns, [&](int index) {
      const int row = pass.inner.quotient(index);
      return posted[lines * pitch + (row * (channels - 1) + team.channel) * inner + index];
    });
  }
};

template <int kVector>
struct ColumnsWalk : Lattice<kVector> {
  using Lattice<kVector>::pass;
  const Args& args;
  int64_t start, stride;

  CKPY_DEVICE ColumnsWalk(const Params& params, const GpuPass& pass, int slab, int split,
                          bool in_pieces = false)
      : Lattice<kVector>(pass), args(params.args) {
    const Form& form = args.form;
    const int batch = pass.batch_slabs.quotient(slab), line = this->line;
    const int64_t channel = int64_t(slab - batch * pass.batch_slabs.value) * pass.slab_channels;
    this->first_channel = batch * form.channels + channel;
    this->channels = int(smaller<int64_t>(pass.slab_channels, form.channels - channel));
    const int column = this->lane * kVector, width = this->channels * pass.inner.value * pass.fold;
    const bool active = line < int(pass.lines.value) && column < width;
    in_pieces ? this->take_piece(pass, split, line, active)
              : this->take_turns(pass, split, line, active);
    start = batch * form.batch_stride + this->first * pass.row_stride + channel * pass.inner.value +
            column;
    stride = pass.step_rows * pass.row_stride;
  }

  CKPY_DEVICE DensePlace place(int step) const {
    const int column = this->lane * kVector;
    const bool straddles = kVector > 1 && pass.channels.quotient(column) !=
                                              pass.channels.quotient(column + kVector - 1);
    return {start + step * stride, index(step, 0) + (straddles ? straddlers_at(args.count) : 0)};
  }

  CKPY_DEVICE int64_t index(int step, int element) const {
    const int column = this->lane * kVector + element, plane = pass.inner.quotient(column);
    const int within = (pass.channels.quotient(plane) - plane) * pass.inner.value + column;
    return (this->first + int64_t(step) * pass.step_rows) * (pass.fold * pass.inner.value) + within;
  }

  CKPY_DEVICE Offsets offsets(int channel) const {
    return args.channel_offsets(this->first_channel + channel);
  }
};

// One thread takes every row of its vector of columns, so it has no slab and no merge.
template <int kVector>
struct WholeColumnsWalk {
  static constexpr int kStates = kVector;
  int64_t start, stride;
  int steps;

  CKPY_DEVICE WholeColumnsWalk(const Params& params, uint32_t vector) {
    const Form& form = params.args.form;
    const Divisor lanes = params.geometry.accumulate.lanes;
    const uint32_t batch = lanes.quotient(vector);
    start = batch * form.batch_stride + int64_t(vector - batch * lanes.value) * kVector;
    stride = form.outer_stride;
    steps = batch < form.batches ? int(form.outer) : 0;
  }

  CKPY_DEVICE DensePlace place(int step) const { return {start + step * stride}; }
  CKPY_DEVICE int64_t index(int step, int) const { return step; }
};

struct StridedWalk : Lattice<1> {
  const Nest& nest;
  const TwoLoops& loops;
  Offsets start;

  CKPY_DEVICE StridedWalk(const NestedParams& params, const GpuPass& pass, int slab, int split)
      : Lattice<1>(pass), nest(params.nest), loops(params.geometry.two_loops) {
    first_channel = int64_t(slab) * pass.slab_channels;
    channels = int(smaller<int64_t>(pass.slab_channels, params.args.channels - first_channel));
    take_turns(pass, split, line, line < int(pass.lines.value) && lane < channels);
    start = offsets(channel_of(0));
  }

  CKPY_DEVICE int64_t index(int step, int) const { return first + int64_t(step) * pass.step_rows; }

  CKPY_DEVICE NestedPlace place(int step) const {
    NestedPlace place{start};
    advance<Loops::kReduced>(nest, index(step, 0), place.offsets);
    return place;
  }

  // x's alone, in a few instructions, where the two loops are all.
  CKPY_DEVICE NestedPlace place_in_two_loops(int step) const {
    const uint32_t row = uint32_t(first) + step * uint32_t(pass.step_rows);
    NestedPlace place{};
    place.offsets.of[CKPY_X] =
        start.of[CKPY_X] + row * loops.stride + loops.inner.quotient(row) * loops.jump;
    return place;
  }

  CKPY_DEVICE Offsets offsets(int channel) const {
    Offsets at{};
    advance<Loops::kKept>(nest, first_channel + channel, at);
    return at;
  }
};

// The schedule deals a block's threads among the channels of a slab.
constexpr int kAnyLanes = 0;

// `kLanes` threads share a channel, and take the vectors of its planes in turn. Where planes are
// ragged, a plane is its aligned vectors and a fixed number of edge elements around them.
template <class X, int kVector, int kLanes, bool kMayBeRagged>
struct PlanesWalk : Rows {
  static constexpr int kStates = 1;
  const Args& args;
  const GpuPass& pass;
  const int own_channel = kLanes ? thread_index() / lanes() : pass.lines.quotient(thread_index());
  const int lane = kLanes ? thread_index() % lanes() : thread_index() - own_channel * lanes();
  int64_t first_channel, start;
  int channels;

  CKPY_DEVICE PlanesWalk(const Params& params, const GpuPass& pass, int slab, int split)
      : args(params.args), pass(pass), first_channel(int64_t(slab) * pass.slab_channels) {
    channels = int(smaller<int64_t>(pass.slab_channels, args.channels - first_channel));
    take_turns(pass, split, lane, own_channel < channels);
    const Form& form = args.form;
    const int64_t channel = first_channel + own_channel;
    start = channel * form.inner;
    if ((kMayBeRagged || kLanes == kAnyLanes) && form.batches > 1) {
      start += divide(channel, form.channels) * (form.batch_stride - form.channels * form.inner);
    }
  }

  CKPY_DEVICE int lanes() const { return kLanes ? kLanes : pass.lines.value; }
  CKPY_DEVICE int slot_of(int channel) const { return channel; }
  template <class Value>
  CKPY_DEVICE void look_up(const Value* table, Value (&values)[1]) const {
    values[0] = table[smaller(own_channel, channels - 1)];
  }

  struct Spot {
    int64_t plane, within;
  };

  // The elements of a plane that come before its first aligned vector.
  CKPY_DEVICE int head(int64_t plane) const {
    if (!kMayBeRagged) return 0;
    // No load is wider than 16 bytes, so that is all the alignment that a vector needs.
    const uint32_t origin =
        uint32_t(reinterpret_cast<uintptr_t>(args.data[CKPY_X])) % 16 / sizeof(X);
    return (0 - origin - uint32_t(start + plane * args.form.outer_stride)) % kVector;
  }

  CKPY_DEVICE Spot vector_spot(int step) const {
    const uint32_t vector = uint32_t(first) + step * uint32_t(pass.step_rows);
    const uint32_t plane = pass.plane_vectors.quotient(vector);
    return {plane, int64_t(vector - plane * pass.plane_vectors.value) * kVector + head(plane)};
  }

  CKPY_DEVICE int64_t edges() const {
    return pass.ragged && own_channel < channels ? args.form.outer * pass.plane_edges.value : 0;
  }

  CKPY_DEVICE Spot edge_spot(uint32_t edge) const {
    const uint32_t plane = pass.plane_edges.quotient(edge);
    const int within = edge - plane * pass.plane_edges.value;
    return {plane,
            within + (within < head(plane) ? 0 : int64_t(pass.plane_vectors.value) * kVector)};
  }

  CKPY_DEVICE DensePlace place(Spot spot) const {
    return {start + spot.plane * args.form.outer_stride + spot.within, index(spot)};
  }
  CKPY_DEVICE int64_t index(Spot spot) const { return spot.plane * args.form.inner + spot.within; }
  CKPY_DEVICE DensePlace place(int step) const { return place(vector_spot(step)); }
  CKPY_DEVICE int64_t index(int step, int element) const {
    return index(vector_spot(step)) + element;
  }

  CKPY_DEVICE Offsets offsets(int channel) const {
    return args.channel_offsets(first_channel + channel);
  }

  template <class Op>
  CKPY_DEVICE auto merge(const Op& op, typename Op::State (&states)[1], Team team) const {
    using State = typename Op::State;
    State* posted = shared_array<State>(0);
    if constexpr (kLanes == kAnyLanes) {
      const Team neighbours(pass.column_team_shift, block_size());
      const State merged = neighbours.merge(op, states[0]);
      if (neighbours.leads) posted[neighbours.channel] = merged;
      block_sync();
      const int posts = lanes() >> pass.column_team_shift;
      const State* own = posted + team.channel * posts;
      return team.gather<kPostsPerMember>(op, posts, [&](int post) { return own[post]; });
    } else {
      constexpr int kWidth = kLanes < kWave ? kLanes : kWave, kPosts = kLanes / kWidth;
      const State merged = merge_lanes<kWidth>(op, states[0]);
      if (lane % kWidth == 0) posted[thread_index() / kWidth] = merged;
      block_sync();
      const State* own = posted + team.channel * kPosts;
      if constexpr (kPosts == 1) return team.leads ? *own : op.empty();
      return team.gather<kPostsPerMember>(op, kPosts, [&](int post) { return own[post]; });
    }
  }
};

}  // namespace ckpy
