// The launches of one layer or RMS norm, and the small chores between its passes.
#pragma once

#include <initializer_list>

#include "gpu/rows/seat.hpp"

namespace ckpy::rows {

// Copies scale and bias, where the passes cannot read them as they lie, to the workspace.
template <class T>
CKPY_DEVICE void pack_parameters(const Params<T>& params, int64_t position) {
  const auto place = params.form.parameters.at(position);
  const auto pack = [&](Parameter parameter, ckpy_role role) {
    const Args& args = params.args;
    if (params.parameters[parameter] == args.data[role]) return;
    const char* given = in_global_memory(args.data[role] + place.offset[parameter]);
    global(reinterpret_cast<T*>(const_cast<char*>(params.parameters[parameter])) + position) =
        load_real<T>(given, args.dtype[role]);
  };
  pack(kScale, CKPY_SCALE), pack(kBias, CKPY_BIAS);
}

// Moments are merged about the first chunk's mean, in double.
template <class T>
CKPY_DEVICE void merge_chunks(const Params<T>& params, Exchange<kGpuHelperBlock>& exchange,
                              int64_t row, bool exists) {
  const ThreadBits& team = params.geometry.chunk_team;
  const int member = team.rank_of(thread_index()), chunks = exists * params.geometry.chunks.value;
  const Fields<T, 2>* states = in_global_memory(params.chunk_states + row * chunks);
  const bool of_moments = params.phase == Phase::kMoments;
  const f64 shift = exists && of_moments ? finite_or_0(states[0][0]) : 0;
  Fields<f64, 2> sums{};
  CKPY_UNROLL_BY_4
  for (int chunk = member; chunk < chunks; chunk += team.size()) {
    const Fields<T, 2> state = states[chunk];
    const int64_t rest = params.form.length - int64_t(chunk) * params.chunk_length;
    const f64 distance = state[0] - shift;
    const f64 sum =
        of_moments ? int(smaller<int64_t>(rest, params.chunk_length)) * distance : distance;
    sums[0] += sum, sums[1] += of_moments ? fma(sum, distance, f64(state[1])) : state[1];
  }
  sums = exchange.sum(sums, team);
  if (!exists || member != 0) return;
  const f64 share = one_over_count(f64(params.form.length));
  const f64 first = params.form.centers ? sums[0] * share : 0, second = sums[1] * share;
  RowState<T>& state = global(params.row_states + row);
  if (of_moments) {
    state.statistics =
        Statistics<T>::of(T(shift + first), T(second - first * first), params.epsilon);
  } else {
    state.projection = {T(first), T(second)};
  }
}

// An item is a piece of dscale or of dbias. The last may reach into the padding of the partials.
template <class T>
CKPY_DEVICE void merge_groups(const Params<T>& params, Exchange<kGpuHelperBlock>& exchange,
                              int64_t item, bool exists) {
  constexpr int kPiece = kMergedBytes / sizeof(T);
  constexpr int kBatch = 8;  // so that one trip to the cache is mostly enough
  using Piece = Bundle<T, kPiece>;
  const GpuPlan& plan = params.geometry;
  const ThreadBits& team = plan.group_team;
  const bool is_dbias = item * kPiece >= plan.position_pitch;
  const int64_t position = item * kPiece - is_dbias * plan.position_pitch;
  const T* const partials = is_dbias ? params.partials[1] : params.partials[0];
  const bool is_wanted = exists && params.args.has(is_dbias ? CKPY_DBIAS : CKPY_DSCALE) &&
                         position < params.form.length;
  const int member = team.rank_of(thread_index()), groups = is_wanted * plan.groups;
  Fields<T, kPiece> sums{};
  CKPY_NO_UNROLL
  for (int first = member; first < groups; first += kBatch * team.size()) {
    Piece batch[kBatch] = {};
    CKPY_UNROLL
    for (int index = 0; index < kBatch; ++index) {
      const int group = first + index * team.size();
      const int64_t at = group * plan.position_pitch + position;
      if (group < groups) batch[index] = global(reinterpret_cast<const Piece*>(partials + at));
    }
    CKPY_UNROLL
    for (const Piece& piece : batch) sums = sums + piece;
  }
  sums = exchange.sum(sums, team);
  if (!is_wanted) return;
  const auto write = [&](Parameter parameter, ckpy_role role, int64_t position, T sum) {
    const int64_t offset = params.form.parameters.at(position).offset[parameter];
    store_real(in_global_memory(params.args.data[role] + offset), params.args.dtype[role], sum);
  };
  CKPY_NO_UNROLL
  for (int at = member; at < smaller<int64_t>(kPiece, params.form.length - position);
       at += team.size()) {
    T sum = 0;
    sums.for_each([&](T value, int index) { sum = index == at ? value : sum; });
    is_dbias ? write(kDbias, CKPY_DBIAS, position + at, sum)
             : write(kDscale, CKPY_DSCALE, position + at, sum);
  }
}

// A chore has many items, and a team of threads for each.
struct Items {
  int64_t count;
  ThreadBits team;

  template <class T>
  CKPY_INLINE static Items of(const Params<T>& params) {
    if (params.chore == Chore::kMergeChunks)
      return {params.end_row - params.first_row, params.geometry.chunk_team};
    if (params.chore == Chore::kMergeGroups)
      return {params.geometry.position_pitch * 2 * int64_t(sizeof(T)) / kMergedBytes,
              params.geometry.group_team};
    return {params.form.length, ThreadBits{}};
  }
  CKPY_INLINE int per_block() const { return kGpuHelperBlock >> (team.high - team.low); }
};

constexpr int kHelperPostBytes = kGpuHelperBlock * 2 * sizeof(f64);

template <class T>
CKPY_DEVICE void assist(const Params<T>& params) {
  const Items items = Items::of(params);
  const int thread = thread_index(), below = thread & ((1 << items.team.low) - 1);
  const int own = thread >> items.team.high << items.team.low | below;
  Exchange<kGpuHelperBlock> exchange(kHelperPostBytes);
  await_earlier_kernels();
  CKPY_NO_UNROLL
  for (int64_t first = int64_t(block_index()) * items.per_block(); first < items.count;
       first += int64_t(block_count()) * items.per_block()) {
    const int64_t item = first + own;
    const bool exists = item < items.count;
    if (params.chore == Chore::kMergeChunks) {
      merge_chunks(params, exchange, item, exists);
    } else if (params.chore == Chore::kMergeGroups) {
      merge_groups(params, exchange, item, exists);
    } else if (exists) {
      pack_parameters(params, item);
    }
  }
}

// Points the passes at scale and bias, or else at their copies. Returns whether it needs those.
template <class T>
bool find_parameters(const TileShape& tile, Params<T>& params) {
  const Args& args = params.args;
  const auto is_usable = [&](Parameter parameter, int item_bytes) {
    const ckpy_role role = kParameterRoles[parameter];
    return !args.has(role) ||
           (bytes_of(args.dtype[role]) == item_bytes &&
            uintptr_t(args.data[role]) % smaller(16, tile.run * item_bytes) == 0 &&
            params.form.is_contiguous(parameter, item_bytes));
  };
  params.are_wide = !is_usable(kScale, tile.item_bytes) || !is_usable(kBias, tile.item_bytes);
  bool packs = false;
  for (const Parameter parameter : {kScale, kBias}) {
    const bool is_copied = params.are_wide && !is_usable(parameter, sizeof(T));
    const int64_t copy_at = parameter * params.geometry.position_pitch * int64_t(sizeof(T));
    params.parameters[parameter] =
        is_copied ? args.workspace + copy_at : args.data[kParameterRoles[parameter]];
    packs |= is_copied;
  }
  return packs;
}

// A lone group's partials are the results, if those are plain arrays. Returns whether they need a
// merge.
template <class T>
bool find_partials(Params<T>& params) {
  const Args& args = params.args;
  const GpuPlan& plan = params.geometry;
  bool merges = false;
  for (const Parameter parameter : {kDscale, kDbias}) {
    const ckpy_role role = kParameterRoles[parameter];
    merges |= args.has(role) && (plan.groups != 1 || bytes_of(args.dtype[role]) != sizeof(T) ||
                                 uintptr_t(args.data[role]) % 16 != 0 ||
                                 !params.form.is_contiguous(parameter, sizeof(T)));
  }
  for (int index = 0; index < 2; ++index) {
    const ckpy_role role = kParameterRoles[kDscale + index];
    if (!args.has(role)) continue;
    T* const own = reinterpret_cast<T*>(args.workspace + plan.partials_at);
    params.partials[index] =
        merges ? own + index * plan.groups * plan.position_pitch : args.pointer<T>(role);
  }
  return merges;
}

template <class T, class Kernel>
Failure launch_passes(Kernel pass, Kernel helper, const TileShape& tile, const Launch& call) {
  const GpuPlan& plan = call.rows->gpu;
  const Form& form = call.rows->form;
  const Args& args = call.args;
  const bool is_backward = args.dtype[CKPY_DY] != 0;
  Params<T> params{};
  params.geometry = plan, params.form = form, params.args = args;
  for (int tensor = 0; tensor < kTensors; ++tensor)
    params.data[tensor] = args.data[(is_backward ? kBackwardRoles : kForwardRoles)[tensor]];
  const uintptr_t statistics = uintptr_t(params.data[kMean]) | uintptr_t(params.data[kInvStd]);
  params.geometry.is_regular &= statistics % (tile.rows * sizeof(T)) == 0;
  params.epsilon = T(args.scalar[CKPY_EPSILON]);
  params.share = 1 / T(larger<int64_t>(form.length, 1));
  params.chunk_length = plan.team.size() * tile.positions;

  Failure failure = nullptr;
  const auto run = [&](Phase phase) {
    params.phase = phase;
    const Grid grid{int(plan.groups * plan.chunks.value), tile.block, plan.shared_bytes,
                    call.stream};
    if (!failure && grid.blocks > 0) failure = launch_kernel(pass, grid, params);
  };
  const auto run_chore = [&](Chore chore) {
    params.chore = chore;
    const Items items = Items::of(params);
    const int blocks =
        int(smaller<int64_t>(ceil_div<int64_t>(items.count, items.per_block()), 1 << 16));
    const Grid grid{blocks, kGpuHelperBlock, 2 * kHelperPostBytes, call.stream};
    if (!failure) failure = launch_kernel(helper, grid, params);
  };

  if (find_parameters(tile, params)) run_chore(Chore::kPackParameters);
  const bool merges = find_partials(params);
  if (plan.chunks.value == 1) {
    params.end_row = form.count;
    run(Phase::kWhole);
  } else {
    params.chunk_states = reinterpret_cast<Fields<T, 2>*>(args.workspace + plan.chunk_states_at);
    params.row_states = reinterpret_cast<RowState<T>*>(args.workspace + plan.row_states_at);
    for (; params.first_row < form.count; params.first_row = params.end_row) {
      params.end_row = smaller(params.first_row + plan.batch, form.count);
      if (!is_backward || !params.data[kInvStd])
        run(Phase::kMoments), run_chore(Chore::kMergeChunks);
      if (is_backward && params.data[kResult])
        run(Phase::kProjection), run_chore(Chore::kMergeChunks);
      run(Phase::kApply);
    }
  }
  if (merges) run_chore(Chore::kMergeGroups);
  return failure;
}

}  // namespace ckpy::rows
