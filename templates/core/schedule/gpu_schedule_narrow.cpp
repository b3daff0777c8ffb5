// Reductions through shared memory: which slab a block takes, and how its threads divide it.
#include <initializer_list>

#include "core/schedule/gpu_cost.hpp"

namespace ckpy {
namespace {

class StagingPlanner {
 public:
  explicit StagingPlanner(const TileFacts& facts)
      : facts_(facts),
        prices_(facts.prices),
        form_(as_batches(facts.work.args.form)),
        vector_(facts.spec.vector),
        item_(facts.work.item_bytes),
        most_vectors_(facts.block * facts.loads),
        choice_(facts.work.ways[0]) {}

  Schedule plan() {
    const int64_t room = int64_t(most_vectors_) * vector_;
    for (int shift = 0; 1 << shift <= kWaveSize; ++shift) {
      const int64_t teams = facts_.block >> shift;
      if (form_.batches > 1) offer_batches(shift);
      offer_channels(teams, shift);
      // Few rows leave room for several channels a team.
      const int64_t fitting = (room / form_.outer - 3 * vector_) / form_.inner;
      if (fitting >= 2 * teams) offer_channels(fitting / teams * teams, shift);
      if (fitting > 0 && fitting < teams) offer_channels(fitting, shift);
      if (form_.inner > 1) offer_channels(smaller(teams, room / 8 / form_.inner), shift);
    }
    if (!choice_.taken()) return refused("the planes are too large for its shared memory");
    best_.seconds = choice_.seconds(), best_.ways[0] = choice_.taken();
    const GpuPass& pass = best_.gpu.accumulate;
    const Staging& staging = best_.gpu.staging;
    lay_out_workspace(facts_, best_);
    best_.explanation.add("%s; reduces %d slabs of %d channels in %d splits, %d threads to each",
                          pass.splits > 1 ? "2 launches" : "1 launch", pass.slabs,
                          staging.batches * staging.channels.value, pass.splits,
                          1 << pass.team_shift);
    return best_;
  }

 private:
  // Contiguous pieces of x, as shared memory holds them.
  struct Pieces {
    int64_t vectors, pitch, most;
  };

  static Form as_batches(const Form& form) {
    if (form.outer > 1 || form.batches > 1) return form;
    return {form.channels, form.inner, 1, 1, form.inner, 1};
  }

  // A pitch keeps the stride's place within a vector. As an odd number of them, it also spreads the
  // pieces over the banks.
  Pieces pieces_of(int64_t length, int64_t stride, bool start_aligned) const {
    const bool is_aligned = start_aligned && facts_.vectors_are_aligned() && stride % vector_ == 0;
    const int64_t slack = is_aligned ? 0 : vector_ - 1, vectors = ceil_div(length + slack, vector_);
    const int64_t phase = stride % vector_;
    const int64_t pitch = (ceil_div(length + 2 * slack - phase, vector_) | 1) * vector_ + phase;
    const int64_t within_32_bits = 1 + (INT32_MAX / 2) / (stride + 1);
    return {vectors, pitch,
            smaller(smaller(most_vectors_ / vectors, shared_elements() / pitch), within_32_bits)};
  }

  int64_t shared_elements() const { return most_vectors_ * vector_ * 17 / 16; }
  int64_t longest_piece() const {
    return smaller(most_vectors_ * vector_, shared_elements() - 2 * vector_) - (vector_ - 1);
  }

  Staging staging_of(int64_t batches, int64_t rows, int64_t channels) const {
    Staging staging{form_};
    staging.extent = (form_.batches - 1) * form_.batch_stride +
                     (form_.outer - 1) * form_.outer_stride + form_.channels * form_.inner;
    staging.batches = int32_t(batches), staging.rows = int32_t(rows);
    staging.channels = Divisor::of(channels);
    staging.batch_slabs = Divisor::of(ceil_div(form_.channels, channels));
    staging.piece_vectors = Divisor::of(most_vectors_);
    staging.row_pitch = int32_t(channels * form_.inner);
    return staging;
  }

  void offer_batches(int shift) {
    const int64_t row = form_.channels * form_.inner, batch = form_.outer * row;
    if (form_.outer_stride != row) return;
    const bool reads_vectors =
        row == 1 && facts_.vectors_are_aligned() && (batch | form_.batch_stride) % vector_ == 0;
    // Gaps spread the batches over the banks, but a few conflicts for a whole vector cost less.
    const bool needs_gaps = batch % ((reads_vectors ? 8 : 2) * vector_) == 0;
    const bool is_flat = form_.batch_stride == batch && !needs_gaps;
    const Pieces pieces = pieces_of(batch, form_.batch_stride, true);
    int64_t batches = is_flat ? longest_piece() / batch : pieces.most;
    if (batches == 0) return;
    // More keep more bytes in flight, so long as every unit still has blocks.
    const int64_t turn = larger<int64_t>((facts_.block >> shift) / form_.channels, 1);
    batches = smaller(batches, larger(turn, int64_t(form_.batches / facts_.resident_blocks(0))));
    batches = smaller(batches > turn ? batches / turn * turn : batches, form_.batches);

    Staging staging = staging_of(batches, form_.outer, form_.channels);
    staging.batch_pitch = int32_t(is_flat ? batch : pieces.pitch);
    if (!is_flat)
      staging.pieces = Staging::kBatches, staging.piece_vectors = Divisor::of(pieces.vectors);
    staging.reads_vectors = reads_vectors;
    offer_teams(staging, shift, batches * staging.batch_pitch + is_flat * 2 * vector_, 1);
  }

  void offer_channels(int64_t most, int shift) {
    if (most == 0) return;
    const int64_t slabs = ceil_div(form_.channels, most);
    int64_t channels = ceil_div(form_.channels, slabs);
    if (slabs > 1) channels = smaller(most, round_up(channels, vector_));
    const int64_t length = channels * form_.inner;
    const bool is_flat = slabs == 1 && form_.outer_stride == length && length % (2 * vector_) != 0;
    const Pieces pieces = pieces_of(length, form_.outer_stride,
                                    ((slabs > 1 ? length : 0) | form_.batch_stride) % vector_ == 0);
    const int64_t most_rows = is_flat ? longest_piece() / length : pieces.most;
    if (most_rows == 0) return;
    const int64_t rows = ceil_div(form_.outer, ceil_div(form_.outer, most_rows));
    if (rows < form_.outer && channels > facts_.block >> shift) return;

    Staging staging = staging_of(1, rows, channels);
    if (!is_flat) {
      staging.pieces = Staging::kRows, staging.piece_vectors = Divisor::of(pieces.vectors);
      staging.row_pitch = int32_t(pieces.pitch);
    }
    const double bytes = double(length * item_);
    offer_teams(
        staging, shift, rows * staging.row_pitch + is_flat * 2 * vector_,
        slabs == 1 ? 1 : bytes / (bytes + prices_.straddle_bytes + prices_.short_piece_bytes));
  }

  void offer_teams(Staging staging, int shift, int64_t shared_elements, double efficiency) {
    const int64_t shared_bytes = round_up(shared_elements, vector_) * item_;
    if (shared_bytes > facts_.device.shared_bytes_per_block) return;
    staging.goes_down = staging.rows >= form_.inner;
    // A team takes strands side by side where there are enough, and otherwise shares each.
    const int64_t strands = staging.goes_down ? form_.inner : staging.rows;
    staging.strand_shift = shift;
    while (staging.strand_shift > 0 && 2 << (shift - staging.strand_shift) <= strands) {
      --staging.strand_shift;
    }
    staging.writes_runs =
        shift == 0 && form_.inner == 1 && staging.rows == form_.outer && form_.outer <= kStagedRun;

    const int64_t slabs = ceil_div<int64_t>(form_.batches, staging.batches) *
                          ceil_div<int64_t>(form_.channels, staging.channels.value);
    const int64_t copies = ceil_div<int64_t>(form_.outer, staging.rows);
    const int64_t threads = int64_t(staging.batches * staging.channels.value) << shift;
    double share = 0;  // only for a way that is priced, since it takes long to count
    const double output =
        cost::output_factor(facts_.work) *
        (staging.writes_runs ? prices_.written_run
                             : prices_.staged_output + shift * prices_.gather_step);
    const double copying =
        prices_.staging_copy +
        facts_.loads * (staging.pieces == Staging::kOne ? prices_.flat_load : prices_.piece_load);
    const double resident = facts_.resident_blocks(shared_bytes);
    for (double waves : {0.0, 1.0, 2.0}) {
      const int64_t splits = larger<int64_t>(smaller(int64_t(waves * resident / slabs), copies), 1);
      if (slabs > max_blocks(facts_.block) / splits || (waves > 0 && splits == 1)) continue;
      if (!choice_.considers_next()) continue;
      if (share == 0) share = share_instructions(staging, shift);
      const double turns = double(ceil_div(copies, splits)), lane = turns * share + output;
      const cost::Blocks blocks{
          double(slabs * splits), resident,
          facts_.work.bytes_moved / efficiency / slabs * turns / copies,
          turns + ceil_div<int64_t>(threads, facts_.block) * lane * prices_.lane_trips,
          facts_.block * (prices_.staging_setup + turns * copying) +
              round_up<int64_t>(threads, kWaveSize) * lane};
      const double seconds = prices_.launch + cost::seconds(facts_, blocks) +
                             (splits > 1 ? merge_seconds(facts_, splits) : 0);
      if (!choice_.takes(seconds)) continue;
      best_.gpu.staging = staging;
      GpuPass& pass = best_.gpu.accumulate;
      pass.blocks = int32_t(slabs * splits), pass.shared_bytes = int32_t(shared_bytes);
      pass.slabs = int32_t(slabs), pass.groups = Divisor::of(slabs);
      pass.splits = int32_t(splits), pass.step_rows = int32_t(splits * staging.rows);
      pass.team_shift = shift;
    }
  }

  // What one thread spends on one copy of one channel.
  double share_instructions(const Staging& staging, int shift) const {
    const Work& work = facts_.work;
    const int64_t unit = staging.reads_vectors ? vector_ : 1;
    const int64_t strands = ceil_div<int64_t>(staging.goes_down ? form_.inner : staging.rows,
                                              1 << (shift - staging.strand_shift));
    const int64_t units = (staging.goes_down ? staging.rows : form_.inner) / unit;
    const int64_t values = ceil_div<int64_t>(units, 1 << staging.strand_shift) * unit;
    const double share = item_ == 8 ? prices_.staged_double_share : prices_.variant_share;
    const double arithmetic = facts_.spec.instructions * share +
                              work.takes_moments * prices_.staged_moments +
                              work.tracks_indices * prices_.staged_index;
    const double value = staging.reads_vectors
                             ? prices_.staged_vector_value + arithmetic
                             : larger(prices_.staged_value + arithmetic,
                                      prices_.staged_read * bank_turns(staging, shift));
    const double closing =
        !staging.writes_runs * prices_.staged_run_close * (1 + work.takes_moments);
    return strands * (values * value + ceil_div<int64_t>(values, kStagedRun) * closing);
  }

  // The most words that 32 neighbouring threads want from one bank at once.
  int bank_turns(const Staging& staging, int shift) const {
    constexpr int kBanks = 32;
    const int channels = staging.batches * staging.channels.value;
    int turns[kBanks] = {}, last_word[kBanks] = {}, most = 1;
    for (int thread = 0; thread < kBanks && thread >> shift < channels; ++thread) {
      const int channel = thread >> shift, member = thread - (channel << shift);
      const int strand = member >> staging.strand_shift,
                unit = member - (strand << staging.strand_shift);
      const int element = staging.channels.quotient(channel) * staging.batch_pitch +
                          staging.channels.remainder(channel) * int(form_.inner) +
                          (staging.goes_down ? unit * staging.row_pitch + strand
                                             : strand * staging.row_pitch + unit);
      const int word = element * int(item_) / 4, bank = word % kBanks;
      if (turns[bank] == 0 || last_word[bank] != word) most = larger(most, ++turns[bank]);
      last_word[bank] = word;
    }
    return most;
  }

  const TileFacts& facts_;
  const Prices& prices_;
  const Form form_;
  const int64_t vector_, item_, most_vectors_;
  Choice choice_;
  Schedule best_;
};

}  // namespace

Schedule schedule_narrow(const TileFacts& facts) { return StagingPlanner(facts).plan(); }

}  // namespace ckpy
