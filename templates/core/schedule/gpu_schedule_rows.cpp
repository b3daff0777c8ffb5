// How a GPU tile is laid over a layer or RMS norm: the threads that share a row, and the grid.
#include "core/schedule/gpu_cost.hpp"
#include "core/schedule/row_form.hpp"

namespace ckpy::rows {
namespace {

// Long rows go in batches of this many chunks for each unit, which bounds the workspace.
constexpr int64_t kBatchChunks = 1024;
constexpr int64_t kMergingThreads = 512;  // for each unit, before rounding up
// The shared memory that a block may add for the sum of its dscale and dbias.
constexpr int kRoundBytes = 16 << 10;

int shift_of(int64_t count) {
  int shift = 0;
  while (int64_t(1) << shift < count) ++shift;
  return shift;
}

ThreadBits bits(int low, int high) { return ThreadBits::of(low, high, kWaveSize); }

class Planner {
 public:
  explicit Planner(const TileFacts& facts)
      : facts_(facts),
        work_(facts.work),
        spec_(facts.spec),
        form_(form_of(work_)),
        is_backward_(work_.family.takes_gradient),
        in_columns_(spec_.vector > 1 ? spec_.layout == Layout::kColumns
                                     : rows_are_innermost(work_)),
        own_rows_(in_columns_ ? spec_.vector : 1),
        run_(spec_.vector / own_rows_),
        waiting_(waiting_of(spec_.layout, spec_.vector, is_backward_)) {}

  Schedule plan() const {
    if (const char* reason = refusal()) return refused(reason);
    Schedule best = refused("it needs more shared memory or blocks than the device has");
    const int most =
        smaller(shift_of(facts_.block), shift_of(ceil_div<int64_t>(form_.length, run_)));
    Choice choice(work_.ways[0]);
    for (int shift = most; shift >= 0; --shift) {
      for (int ahead = 0; ahead <= most_turns_ahead(); ++ahead) {
        if (!choice.considers_next()) continue;
        const Schedule offer = with_team(shift, ahead);
        if (!offer.refusal && choice.takes(offer.seconds)) best = offer;
      }
    }
    best.ways[0] = choice.taken();
    return best;
  }

 private:
  int most_turns_ahead() const {
    if (kPlatform == Platform::kHip || waiting_ == Waiting::kNowhere) return 0;
    if (waiting_ != Waiting::kInShared) return 1;
    // Narrower copies pass through the first cache, which a further stage would shrink.
    return facts_.copies_are_async() *
           (spec_.vector * work_.item_bytes == 16 ? kMostTurnsAhead : 1);
  }

  const char* refusal() const {
    if (spec_.layout == Layout::kStrided) return nullptr;
    if (work_.elements == 0) return "x is empty";
    if (form_.positions.rank > 1) return "the normalised axes do not fold into one";
    if (form_.rows.rank > kGpuRowLoops) return "the other axes do not fold into three";
    if (larger(form_.count, form_.length) > 1 << 30) return "it has over 2^30 rows or positions";
    if (spec_.vector == 1) return nullptr;
    if (!facts_.vectors_are_aligned()) return "the buffers are not aligned to its vectors";
    const Walk<kTensors>&along = in_columns_ ? form_.rows : form_.positions,
          &across = in_columns_ ? form_.positions : form_.rows;
    for (int tensor = kX; tensor <= kResult; ++tensor) {
      if (!has(work_, tensor)) continue;
      if (along.step(tensor) != work_.item_bytes) {
        return in_columns_ ? "the rows are not side by side in every tensor"
                           : "the rows are not contiguous in every tensor";
      }
      int64_t bits = along.loops[0].size * work_.item_bytes;
      for (int depth = 0; depth < kGpuRowLoops; ++depth)
        bits |= across.loops[depth].stride[tensor] | along.loops[depth + 1].stride[tensor];
      if (bits % (spec_.vector * work_.item_bytes) != 0) return "the data is not whole vectors";
    }
    return nullptr;
  }

  Schedule with_team(int shift, int turns_ahead) const {
    Schedule result;
    result.rows.form = form_;
    GpuPlan& plan = result.rows.gpu;
    const int all = shift_of(facts_.block), cut = in_columns_ ? all - shift : shift;
    plan.team = in_columns_ ? bits(cut, all) : bits(0, cut);
    plan.peers = in_columns_ ? bits(0, cut) : bits(cut, all);
    plan.spacing = run_ << shift, plan.spacing_shift = shift_of(plan.spacing);
    plan.can_start_early = facts_.can_start_early();
    for (int depth = 0; depth + 1 < kGpuRowLoops; ++depth)
      plan.loop_sizes[depth] = Divisor::of(form_.rows.loops[depth].size);

    plan.turns_ahead = turns_ahead;
    lay_out_shared_memory(plan);
    const int64_t chunks =
        larger<int64_t>(ceil_div<int64_t>(form_.length, (facts_.loads * run_) << shift), 1);
    const int64_t most_blocks = max_blocks(facts_.block);
    if (plan.shared_bytes > facts_.device.shared_bytes_per_block || chunks > most_blocks)
      return refused("too large");

    const int64_t turn_rows = plan.peers.size() * own_rows_;
    const int64_t batch_turns =
        larger<int64_t>(facts_.device.units * kBatchChunks / chunks / turn_rows, 1);
    plan.chunks = Divisor::of(chunks);
    const int64_t load_stride = form_.positions.step(kX) / work_.item_bytes * plan.spacing;
    plan.load_stride = int32_t(load_stride);
    plan.is_regular = chunks == 1 && (turns_ahead > 0 || waiting_ == Waiting::kNowhere) &&
                      plan.load_stride == load_stride &&
                      form_.length >= sure_loads(spec_.vector, facts_.loads) * plan.spacing &&
                      lies_regularly();
    plan.batch = chunks > 1 ? smaller(batch_turns * turn_rows, form_.count) : form_.count;
    const int64_t turns = ceil_div(plan.batch, turn_rows);
    const int64_t resident = int64_t(facts_.resident_blocks(plan.shared_bytes));
    const bool block_stays = stays(run_, is_backward_);
    if (!block_stays && turns > most_blocks / chunks) return refused("too large");
    plan.groups =
        int32_t(block_stays ? smaller(turns, larger<int64_t>(resident / chunks, 1)) : turns);
    if (plan.groups > 0)
      plan.groups = int32_t(ceil_div(turns, ceil_div<int64_t>(turns, plan.groups)));

    const int helper = shift_of(kGpuHelperBlock);
    plan.chunk_team = bits(0, smaller(shift_of(chunks / 4), helper));
    // A thread takes at least four groups, and the threads should all be resident at once.
    const int64_t pieces = larger<int64_t>(2 * form_.length * value_bytes(work_) / kMergedBytes, 1);
    const int64_t sharers =
        smaller<int64_t>(plan.groups / 4, facts_.device.units * kMergingThreads / pieces);
    plan.group_team = bits(helper - smaller(shift_of(sharers), helper - 1), helper);
    result.workspace_size = lay_out_workspace(plan);
    result.seconds = seconds(plan, turns, double(resident));
    result.explanation.add("%ld blocks, %d threads a row, %ld rows a turn", plan.groups * chunks,
                           plan.team.size(), turn_rows);
    if (plan.is_regular) result.explanation.add(", regular");
    if (turns_ahead == 1) result.explanation.add(", fetched a turn ahead");
    if (turns_ahead > 1) result.explanation.add(", fetched %d turns ahead", turns_ahead);
    if (chunks > 1) {
      result.explanation.add("; rows in %ld chunks, %ld batches", chunks,
                             ceil_div(form_.count, larger<int64_t>(plan.batch, 1)));
    }
    return result;
  }

  bool lies_regularly() const {
    const Walk<kTensors>& rows = form_.rows;
    if (kPlatform == Platform::kHip || spec_.layout == Layout::kStrided) return false;
    if (is_backward_ && !(has(work_, kInvStd) && has(work_, kResult))) return false;
    bool holds = rows.rank <= regular_loops(run_);
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      if (!has(work_, tensor)) continue;
      const bool is_statistic = tensor >= kMean;
      holds &= is_statistic || form_.positions.step(tensor) == form_.positions.step(kX);
      int64_t dense = value_bytes(work_);
      for (int depth = 0; depth < rows.rank; dense *= rows.loops[depth++].size) {
        const auto& loop = rows.loops[depth];
        holds &= loop.size == 1 || loop.stride[tensor] == (is_statistic ? dense : loop.stride[kX]);
      }
    }
    return holds;
  }

  void lay_out_shared_memory(GpuPlan& plan) const {
    const int value = value_bytes(work_), runs = 2 * facts_.loads;
    const int run_bytes = facts_.block * run_ * value;
    plan.post_bytes = round_up(plan.team.posts(facts_.block) * 2 * own_rows_ * value, 16);
    plan.stage_at = 2 * plan.post_bytes + spec_.holds * runs * run_bytes;
    const int vectors = (1 + has(work_, kSecond)) * facts_.loads;
    plan.stage_bytes = facts_.block * (vectors * spec_.vector * work_.item_bytes +
                                       is_backward_ * 2 * own_rows_ * value);
    const int staged = (waiting_ == Waiting::kInShared) * plan.turns_ahead * plan.stage_bytes;
    plan.round_runs = larger(smaller(larger(staged, kRoundBytes) / run_bytes, runs), 1);
    const int round =
        plan.round_runs * run_bytes + plan.peers.size() * piece_of(run_, value) * value;
    plan.shared_bytes = plan.stage_at + larger(staged, sums_parameters(work_) * round);
  }

  size_t lay_out_workspace(GpuPlan& plan) const {
    const int64_t value = value_bytes(work_), long_rows = (plan.chunks.value > 1) * plan.batch;
    plan.position_pitch = round_up<int64_t>(form_.length, 32);
    const int64_t array = plan.position_pitch * value;
    // Whether a run is aligned shows only when the plan runs.
    const int scale = work_.args.dtype[CKPY_SCALE], bias = work_.args.dtype[CKPY_BIAS];
    bool may_pack = scale != 0 && bias != 0 && scale != bias;
    for (const Parameter parameter : {kScale, kBias}) {
      const int dtype = work_.args.dtype[kParameterRoles[parameter]];
      may_pack |= dtype != 0 && (run_ > 1 || bytes_of(dtype) < work_.item_bytes ||
                                 !form_.is_contiguous(parameter, bytes_of(dtype)));
    }
    plan.partials_at = may_pack * 2 * array;
    plan.row_states_at = plan.partials_at + sums_parameters(work_) * 2 * plan.groups * array;
    plan.chunk_states_at = plan.row_states_at + long_rows * 4 * value;
    return size_t(plan.chunk_states_at + long_rows * plan.chunks.value * 2 * value);
  }

  // Of the contiguous bytes that neighbouring threads move at once.
  double efficiency(const GpuPlan& plan, double turns) const {
    const int64_t extent = in_columns_ ? form_.rows.loops[0].size : form_.length;
    const int64_t piece = (in_columns_ ? plan.peers : plan.team).size() * spec_.vector;
    if (piece >= extent) return 1;
    const double bytes = double(piece * work_.item_bytes);
    const Prices& prices = facts_.prices;
    if (in_columns_ || plan.chunks.value > 1) {
      // Blocks that share a unit drift apart, and then write their shared sectors one at a time.
      const bool straddles = extent * work_.item_bytes % 32 != 0 && facts_.blocks_per_unit() > 1;
      return bytes /
             (larger(bytes, 32.0) + prices.rows_across_bytes +
              straddles * prices.rows_straddle_bytes * turns / (turns + prices.rows_drift_turns));
    }
    // The thread's other loads take the rest of the line, unless they bypass the first cache.
    const bool bypasses = plan.turns_ahead > 0 && waiting_ == Waiting::kInShared;
    return bytes / (bytes + 0.25 * larger(32 - bytes, 0.0) + prices.rows_along_bytes +
                    bypasses * prices.rows_ahead_bytes);
  }

  // Of a sum across those threads: shuffles, and then the reading of the waves' posts.
  static int steps_of(ThreadBits threads) {
    const int gatherers = __builtin_popcount(threads.gatherers);
    return __builtin_popcount(threads.lanes) +
           threads.meets() * (gatherers + (threads.waves >> gatherers));
  }

  double exchange_instructions(const GpuPlan& plan) const {
    return steps_of(plan.team) * own_rows_ * 2 * facts_.prices.rows_exchange_step;
  }

  // A thread's, in a block that takes one turn.
  double instructions_once(const GpuPlan& plan) const {
    const Prices& prices = facts_.prices;
    int least = 1;
    while (least < facts_.loads && !may_stop_at(least, facts_.loads)) ++least;
    const double loads =
        larger<double>(least, double(form_.length) / plan.chunks.value / plan.spacing);
    // Neighbouring teams' pieces are a row apart.
    const double piece = double(plan.spacing * work_.item_bytes);
    const double apart = larger(piece, smaller<double>(form_.length * work_.item_bytes, 128));
    const double lines = double(kWaveSize) / plan.team.size() * apart / 128;
    const double per_value = prices.rows_once_value + spec_.instructions * prices.variant_share;
    return prices.rows_once_setup + facts_.loads * prices.rows_once_load +
           exchange_instructions(plan) +
           loads * (spec_.vector * per_value + lines * prices.rows_once_line);
  }

  // Likewise, in a block that stays.
  double instructions_over(const GpuPlan& plan, double turns, int exchanges) const {
    const Prices& prices = facts_.prices;
    const double per_value =
        (is_backward_ ? prices.rows_backward_value : prices.rows_forward_value) +
        (spec_.vector == 1) *
            (plan.is_regular ? prices.rows_single_value : prices.rows_irregular_value) +
        spec_.holds * prices.rows_held_value + spec_.instructions * prices.variant_share;
    const double per_load = prices.rows_load + (plan.turns_ahead > 0) * prices.rows_ahead_load;
    const double turn =
        prices.rows_turn + !plan.is_regular * prices.rows_irregular_turn +
        (spec_.layout == Layout::kStrided) * prices.rows_nested_turn * form_.rows.rank +
        facts_.loads * (spec_.vector * per_value + (1 + is_backward_) * per_load) +
        exchanges * exchange_instructions(plan);
    const double rounds = ceil_div(2 * facts_.loads, plan.round_runs);
    const double posts =
        sums_parameters(work_) * (2 * facts_.loads * run_ + rounds * plan.peers.size());
    return prices.rows_setup + posts * prices.rows_post_step + turns * turn;
  }

  // Of a trip to memory, what a later turn waits for.
  double trip_share(const GpuPlan& plan) const {
    if (plan.turns_ahead == 0) return 1;
    if (waiting_ == Waiting::kInCache) return facts_.prices.rows_cached_trip;
    return facts_.prices.rows_prefetched_trip / plan.turns_ahead;
  }

  // Over that of a byte in a plain stream.
  double byte_price(const GpuPlan& plan, double turns) const {
    const Prices& prices = facts_.prices;
    if (plan.turns_ahead > 1) return prices.rows_deep_byte;
    if (plan.turns_ahead == 0)
      return turns > 1 && own_rows_ > 1 && !is_backward_ ? prices.rows_waiting_byte : 1;
    return waiting_ == Waiting::kInCache && has(work_, kDsum) ? prices.rows_cached_sum_byte : 1;
  }

  double seconds(const GpuPlan& plan, int64_t turns, double resident) const {
    const Prices& prices = facts_.prices;
    if (plan.groups == 0) return prices.launch;
    const bool is_cut = plan.chunks.value > 1;
    const double blocks = double(plan.groups) * plan.chunks.value;
    const double batches = double(form_.count) / double(plan.batch);
    const double block_turns = double(ceil_div<int64_t>(turns, plan.groups));
    const bool meets = plan.team.meets();
    const bool moments = !is_backward_ || !has(work_, kInvStd);
    const int exchanges = moments + is_backward_;
    const double instructions = stays(run_, is_backward_)
                                    ? instructions_over(plan, block_turns, exchanges)
                                    : instructions_once(plan);
    const double trips = 1 + (block_turns - 1) * trip_share(plan) +
                         block_turns * meets * exchanges *
                             (resident > facts_.device.units ? prices.rows_barrier_trips
                                                             : prices.rows_lone_barrier_trips);
    const double byte = byte_price(plan, block_turns) / efficiency(plan, block_turns);
    const double least = (block_turns - 1) * prices.rows_least_turn / larger(plan.turns_ahead, 1);
    const auto pass = [&](double element_bytes) {
      const double bytes = double(plan.batch) * double(form_.length) * element_bytes * byte;
      return larger(least, cost::seconds(facts_, {blocks, resident, bytes / blocks, trips,
                                                  facts_.block * instructions}));
    };
    double total =
        prices.launch + batches * pass(work_.apply_bytes + !work_.applies * work_.accumulate_bytes);
    if (is_cut) {
      total += exchanges * (double(ceil_div(form_.count, plan.batch)) * prices.rows_cut_launches +
                            batches * pass(work_.accumulate_bytes));
    }
    if (sums_parameters(work_)) {
      const double bytes = double(plan.groups) * double(form_.length) * 2 * value_bytes(work_);
      total += (plan.groups > 1) * prices.rows_merge_launch +
               2 * batches * bytes / facts_.device.bytes_per_second;
    }
    return total;
  }

  const TileFacts& facts_;
  const Work& work_;
  const InstanceSpec& spec_;
  const Form form_;
  const bool is_backward_, in_columns_;
  const int own_rows_, run_;  // of a vector
  const Waiting waiting_;
};

}  // namespace
}  // namespace ckpy::rows

ckpy::Schedule ckpy::schedule_rows(const Work& work, const InstanceSpec& spec,
                                   const ckpy_device& device) {
  return rows::Planner(TileFacts{work, spec, device}).plan();
}
