// dscale and dbias, as a block adds them up.
#pragma once

#include "gpu/rows/seat.hpp"

namespace ckpy::rows {

// A thread's sums: a run for each load of dscale, and then for each of dbias. They are in
// registers, or in shared memory for a tile that holds.
template <class Tile>
class Partials {
 public:
  using T = typename Tile::T;
  using Run = Fields<T, Tile::kRun>;
  static constexpr int kRuns = 2 * Tile::kLoads;

  CKPY_DEVICE explicit Partials(int shared_at)
      : shared_(shared_array<Piece>(shared_at) + thread_index()) {
    CKPY_UNROLL
    for (int index = 0; index < kRuns; ++index) set(index, {});
  }

  CKPY_DEVICE Run get(int index) const {
    if constexpr (Tile::kHolds) {
      return bit_cast<Run>(Pieces::from([&](int piece) { return held(index, piece); }));
    } else {
      return runs_[index];
    }
  }

  CKPY_DEVICE void set(int index, const Run& run) {
    if constexpr (Tile::kHolds) {
      bit_cast<Pieces>(run).for_each([&](Piece value, int piece) { held(index, piece) = value; });
    } else {
      runs_[index] = run;
    }
  }

 private:
  using Piece = Words<smaller<int>(4, sizeof(Run) / 4)>;
  using Pieces = Fields<Piece, sizeof(Run) / sizeof(Piece)>;

  CKPY_DEVICE Piece& held(int index, int piece) const {
    return shared_[(index * Pieces::kSize + piece) * Tile::kBlock];
  }

  Piece* const shared_;
  Run runs_[Tile::kHolds ? 1 : kRuns];
};

// Leaves the block's sums in its group's line of the partials. Each peer lays its runs out in a
// line of shared memory, and then each thread adds up a piece of all those lines.
template <class Tile>
CKPY_DEVICE void post_partials(const Seat<Tile>& seat, const Partials<Tile>& partials) {
  using T = typename Tile::T;
  constexpr int kRuns = Partials<Tile>::kRuns, kPiece = piece_of(Tile::kRun, sizeof(T));
  using Piece = Bundle<T, kPiece>;
  const Params<T>& params = seat.params;
  const GpuPlan& plan = params.geometry;
  T* const lines = shared_array<T>(plan.stage_at);
  const int pitch = plan.round_runs * plan.spacing + kPiece;  // lines begin in different banks

  CKPY_NO_UNROLL
  for (int first = 0; first < kRuns; first += plan.round_runs) {
    const int runs = smaller(plan.round_runs, kRuns - first);
    block_sync();
    T* const own = lines + seat.peer * pitch + seat.member * Tile::kRun;
    CKPY_UNROLL
    for (int index = 0; index < kRuns; ++index) {
      if (index < first || index >= first + runs) continue;
      auto* const to =
          reinterpret_cast<Bundle<T, Tile::kRun>*>(own + (index - first) * plan.spacing);
      *to = {partials.get(index)};
    }
    block_sync();

    CKPY_NO_UNROLL
    for (int at = thread_index() * kPiece; at < runs * plan.spacing; at += Tile::kBlock * kPiece) {
      const int place = first * plan.spacing + at;
      const bool is_dbias = place >= params.chunk_length;
      const int position = place - is_dbias * params.chunk_length;
      T* const line = is_dbias ? params.partials[1] : params.partials[0];
      if (line == nullptr || position >= seat.chunk_size()) continue;
      Fields<T, kPiece> sum{};
      CKPY_UNROLL_BY_4
      for (int peer = 0; peer < plan.peers.size(); ++peer)
        sum = sum + Piece(*reinterpret_cast<const Piece*>(lines + peer * pitch + at));
      Piece& posted =
          global(reinterpret_cast<Piece*>(line + seat.group * plan.position_pitch +
                                          int64_t(seat.chunk) * params.chunk_length + position));
      if (!Tile::kIsRegular && params.first_row > 0)
        sum = sum + Piece(posted);  // earlier batches of long rows
      posted = {sum};
    }
  }
}

}  // namespace ckpy::rows
