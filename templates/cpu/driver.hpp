// Threads and cache blocking, for every operation and layout. A family owns the SIMD loops.
//
// An operation `Op` (cpu/*.j2) names its tensors and its vector type `V`, and gives the stages:
//
//   first pass   start(args, at) -> State; merge(State, State); and the runs of cpu/runs.hpp
//   between      finish(launch, at, channel, State): writes results, and returns coefficients
//   second pass  apply(access, coefficients)
#pragma once

#include "cpu/threads.hpp"

namespace ckpy::cpu {

struct WithoutFirstPass {
  struct State {};
  CKPY_INLINE State start(const Args&, const Offsets&) const { return {}; }
};

// What the driver asks of a layout.
template <class Op>
class Family {
 public:
  using State = typename Op::State;
  using Value = Lane<typename Op::V>;

  Family(const Launch& launch, int64_t extent, int64_t line, const Nest* nest = nullptr)
      : launch(launch), extent(extent), line(line), nest(nest) {}

  // Merges positions `along` of some channels into their states.
  virtual void accumulate(Range /*channels*/, Range /*along*/, State*) const {}
  // Reduces whole channels and writes their results, if it can do so without states.
  virtual bool reduce_directly(Range /*channels*/) const { return false; }
  // The second pass, over elements in memory order.
  virtual void apply(Range /*elements*/, Table<Value>) const {}

  const Launch& launch;
  const int64_t extent;  // the positions along a channel
  const int64_t line;    // a group of channels does not cross a multiple of this
  const Nest* const nest;  // null where the problem has a Form

 protected:
  ~Family() = default;
};

template <class Op>
class Driver {
 public:
  using State = typename Op::State;
  using Value = Lane<typename Op::V>;
  static_assert(sizeof(State) <= kCpuStateBytes);

  Driver(const Family<Op>& family, bool holds)
      : family_(family),
        launch_(family.launch),
        args_(launch_.args),
        geometry_(launch_.cpu),
        op_(args_),
        holds_(holds) {}

  CKPY_OUT_OF_LINE Failure run() const {
    alignas(64) char on_stack[kCpuStackScratchBytes];
    char* scratch = geometry_.scratch_bytes <= kCpuStackScratchBytes ? on_stack : args_.workspace;
    run_on_team(launch_, [&](Team team) { work(team, scratch); });
    return nullptr;
  }

 private:
  // The second pass takes a thread's elements in chunks from last to first, to meet what the first
  // pass left in the cache. Chunks and shares are whole cache lines of the mask.
  static constexpr int64_t kChunk = 32768, kElementGranule = 512;

  bool accumulates() const { return Op::kAccumulates && launch_.accumulates; }
  bool applies() const { return Op::kApplies && launch_.applies; }

  CKPY_OUT_OF_LINE void work(Team team, char* scratch) const {
    const CpuSplit split = split_among(team.size, args_.channels, geometry_);
    const bool has_task = team.member < split.shares * split.parts;
    const int64_t share = team.member % split.shares, part = team.member / split.shares;
    const Range channels =
        has_task ? share_of(args_.channels, share, split.shares, geometry_.granule) : Range{0, 0};
    const bool all_at_once = split.parts == 1 && (holds_ || !applies());
    const Table<Value> table{reinterpret_cast<Value*>(scratch), geometry_.table_pitch, 0};

    if (split.parts == 1) {
      take_whole_channels(channels, all_at_once ? nullptr : &table);
    } else {
      State* states = reinterpret_cast<State*>(scratch + geometry_.table_bytes);
      if (accumulates()) {
        const int64_t granule = family_.extent >= 1024 * split.parts ? 64 : 1;
        const Range along = share_of(family_.extent, part, split.parts, granule);
        for (Range group = first_group(channels); group.size(); group = next(group, channels)) {
          accumulate(group, along, states + part * args_.channels + group.begin);
        }
        team.meet();
      }
      const Range own = share_of(args_.channels, team.member, team.size, 16);
      finish(own, states + own.begin, split.parts, table);
    }
    if (all_at_once || !applies()) return;
    team.meet();
    apply_share(team, table);
  }

  // Without a shared table, each group's second pass follows its first while it is in the cache.
  void take_whole_channels(Range channels, const Table<Value>* shared) const {
    constexpr int64_t kPitch = kCpuGroupLimit + 16;
    State states[kCpuGroupLimit];
    alignas(64) Value coefficients[Op::kApplies ? Op::kCoefficients * kPitch : 1];
    for (Range group = first_group(channels); group.size(); group = next(group, channels)) {
      if (!Op::kApplies && family_.reduce_directly(group)) continue;
      if (accumulates()) accumulate(group, {0, family_.extent}, states);
      const Table<Value> own{coefficients, kPitch, group.begin * geometry_.repeat};
      finish(group, states, 1, shared ? *shared : own);
      if (applies() && !shared) apply_group(group, own);
    }
  }

  Range first_group(Range channels) const { return next({0, channels.begin}, channels); }

  Range next(Range group, Range channels) const {
    const int64_t line_end = (divide(group.end, family_.line) + 1) * family_.line;
    return {group.end, smaller(smaller(group.end + geometry_.group, line_end), channels.end)};
  }

  CKPY_INLINE Offsets offsets(int64_t channel) const {
    if (family_.nest == nullptr) return args_.channel_offsets(channel);
    Offsets at{};
    advance<Loops::kKept>(*family_.nest, channel, at);
    return at;
  }

  CKPY_OUT_OF_LINE void accumulate(Range group, Range along, State* states) const {
    if constexpr (Op::kAccumulates) {
      for (int64_t channel = group.begin; channel < group.end; ++channel) {
        states[channel - group.begin] = op_.start(args_, offsets(channel));
      }
      if (along.size() > 0) family_.accumulate(group, along, states);
    }
  }

  CKPY_OUT_OF_LINE void finish(Range channels, const State* states, int64_t parts,
                               Table<Value> table) const {
    for (int64_t channel = channels.begin; channel < channels.end; ++channel, ++states) {
      const Offsets at = offsets(channel);
      State state = accumulates() ? *states : op_.start(args_, at);
      if constexpr (Op::kAccumulates) {
        for (int64_t part = 1; part < parts && accumulates(); ++part) {
          state = op_.merge(state, states[part * args_.channels]);
        }
      }
      if constexpr (Op::kApplies) {
        const auto coefficients = op_.finish(launch_, at, channel, state);
        if (applies()) enter(table, channel, coefficients);
      } else {
        op_.finish(args_, at, state);
      }
    }
  }

  template <class Coefficients>
  CKPY_INLINE void enter(Table<Value> table, int64_t channel, Coefficients coefficients) const {
    const int64_t repeat = geometry_.repeat;
    for (int64_t row = 0; row < geometry_.fold; ++row) {
      const int64_t first = (row * args_.channels + channel) * repeat;
      for (int64_t entry = first; entry < first + repeat; ++entry) {
        CKPY_UNROLL
        for (int k = 0; k < Coefficients::kSize; ++k) *table.at(k, entry) = coefficients[k];
      }
    }
  }

  void apply_group(Range group, Table<Value> table) const {
    const Form& form = args_.form;
    const int64_t width = form.channels * form.inner;
    if (group.size() == form.channels) return family_.apply({0, form.outer * width}, table);
    for (int64_t row = form.outer - 1; row >= 0; --row) {
      const int64_t start = row * width;
      family_.apply({start + group.begin * form.inner, start + group.end * form.inner}, table);
    }
  }

  void apply_share(Team team, Table<Value> table) const {
    const int64_t elements = args_.channels * args_.count;
    const Range own = share_of(elements, team.member, team.size, kElementGranule);
    const int64_t chunk = accumulates() ? kChunk : larger<int64_t>(own.size(), 1);
    for (int64_t index = ceil_div(own.size(), chunk) - 1; index >= 0; --index) {
      const int64_t begin = own.begin + index * chunk;
      family_.apply({begin, smaller(begin + chunk, own.end)}, table);
    }
  }

  const Family<Op>& family_;
  const Launch& launch_;
  const Args& args_;
  const CpuGeometry& geometry_;
  const Op op_;
  const bool holds_;
};

}  // namespace ckpy::cpu
