// How a turn's rows reach a thread: straight from memory, or else fetched during an earlier turn.
// A thread reads only what it fetched itself.
#pragma once

#include "gpu/rows/seat.hpp"

namespace ckpy::rows {

template <class Tile>
using RowStatistics = Fields<Statistics<typename Tile::T>, Tile::kRows>;

// Brings x and the second tensor, if there is one; and in backward any statistics that are given.
template <class Tile, bool kIsBackward>
class DirectSupply {
 public:
  using T = typename Tile::T;
  using Row = typename Seat<Tile>::Row;
  using Elements = typename Tile::Elements;

  CKPY_DEVICE explicit DirectSupply(const Seat<Tile>& seat) : seat_(seat), params_(seat.params) {}

  CKPY_DEVICE bool has_second() const { return kIsBackward || params_.data[kSecond] != nullptr; }
  CKPY_DEVICE bool has_statistics() const {
    return kIsBackward && (Tile::kIsRegular || params_.data[kInvStd] != nullptr);
  }

  // x comes first. Loads past the data give zeros.
  CKPY_DEVICE void take(Tensor tensor, const Row& row, Elements (&into)[Tile::kLoads]) const {
    seat_.load(tensor, row, into);
  }

  CKPY_DEVICE RowStatistics<Tile> take_statistics(const Row& row) const {
    return statistics_from(row, [&](Tensor tensor) {
      return Fields<T, Tile::kRows>::from(
          [&](int index) { return load_element<T>(seat_.statistic(tensor, row, index)); });
    });
  }

  // Once all of a turn has been taken.
  CKPY_DEVICE void go_on_from(const Row&) const {}

 protected:
  template <class Read>
  CKPY_DEVICE RowStatistics<Tile> statistics_from(const Row& row, Read read) const {
    Fields<T, Tile::kRows> means{}, inv_stds{};
    if (has_statistics() && row.exists) {
      if (params_.form.centers) means = read(kMean);
      inv_stds = read(kInvStd);
    }
    return RowStatistics<Tile>::from(
        [&](int index) { return Statistics<T>{means[index], inv_stds[index]}; });
  }

  CKPY_DEVICE int turns_ahead() const { return params_.geometry.turns_ahead; }
  CKPY_DEVICE bool looks_ahead() const { return Tile::kIsRegular || turns_ahead() > 0; }

  // To the second cache.
  CKPY_DEVICE void prefetch_row(Tensor tensor, const Row& row) const {
    const auto line = seat_.line(tensor, row);
    if constexpr (Tile::kVector == 1) {
      // Neighbouring threads share their cache lines, so each asks for one load's.
      const int load = thread_index() % Tile::kLoads;
      if (load < line.loads) prefetch(line.first + load * line.stride);
    } else {
      seat_.each_address(line, 0, Tile::kLoads, [](int, const char* at) { prefetch(at); });
    }
  }

  const Seat<Tile>& seat_;
  const Params<T>& params_;
};

// Backward's tensors, through the second cache, if the schedule looks ahead.
template <class Tile>
class CachedSupply : public DirectSupply<Tile, /*kIsBackward=*/true> {
 public:
  using DirectSupply<Tile, true>::DirectSupply;

  CKPY_DEVICE void go_on_from(const typename Seat<Tile>::Row& row) const {
    if (!this->looks_ahead()) return;
    const auto next = this->seat_.row_after(row);
    this->prefetch_row(kX, next), this->prefetch_row(kDy, next);
    if (this->params_.data[kDsum] != nullptr) this->prefetch_row(kDsum, next);
    if (!this->has_statistics() || !next.exists) return;
    if (this->params_.form.centers) prefetch(this->seat_.statistic(kMean, next, 0));
    prefetch(this->seat_.statistic(kInvStd, next, 0));
  }
};

// Through a ring of stages in shared memory, if the schedule looks ahead.
template <class Tile, bool kIsBackward>
class StagedSupply : public DirectSupply<Tile, kIsBackward> {
  using Direct = DirectSupply<Tile, kIsBackward>;
  using T = typename Tile::T;
  using Row = typename Seat<Tile>::Row;
  using Elements = typename Tile::Elements;
  using Direct::looks_ahead;
  using Direct::params_;
  using Direct::seat_;
  using Direct::turns_ahead;
  static constexpr int kLoads = Tile::kLoads;

 public:
  CKPY_DEVICE explicit StagedSupply(const Seat<Tile>& seat) : Direct(seat) {
    CKPY_NO_UNROLL
    for (int turn = 0; turn < turns_ahead(); ++turn) {
      clear_from(seat.loads);
      fetch(seat.first_row(turn));
    }
  }

  CKPY_DEVICE void take(Tensor tensor, const Row& row, Elements (&into)[kLoads]) const {
    if (!looks_ahead()) return Direct::take(tensor, row, into);
    if (tensor == kX) {
      wait_for_copies<kMostTurnsAhead - 1>();
      if (turns_ahead() == 1) wait_for_copies<0>();
    }
    CKPY_UNROLL
    for (int load = 0; load < kLoads; ++load) into[load] = slot(tensor, load);
  }

  CKPY_DEVICE RowStatistics<Tile> take_statistics(const Row& row) const {
    if (!looks_ahead()) return Direct::take_statistics(row);
    return this->statistics_from(
        row, [&](Tensor tensor) -> Bundle<T, Tile::kRows> { return values(tensor); });
  }

  CKPY_DEVICE void go_on_from(const Row& row) {
    if (looks_ahead()) fetch(seat_.row_after(row, turns_ahead()));
  }

 private:
  CKPY_DEVICE Elements& slot(Tensor tensor, int load) const {
    return shared_array<Elements>(
        stage_at_)[(tensor * kLoads + load) * Tile::kBlock + thread_index()];
  }

  CKPY_DEVICE Bundle<T, Tile::kRows>& values(Tensor tensor) const {
    constexpr int kElementBytes = 2 * kLoads * Tile::kBlock * sizeof(Elements);
    return shared_array<Bundle<T, Tile::kRows>>(
        stage_at_ + kElementBytes)[(tensor - kMean) * Tile::kBlock + thread_index()];
  }

  // Slots that no copy fills hold zeros, so that taking them needs no condition.
  CKPY_DEVICE void clear_from(int first) const {
    CKPY_NO_UNROLL
    for (int load = larger(first, 0); load < kLoads; ++load) {
      slot(kX, load) = {};
      if (this->has_second()) slot(kSecond, load) = {};
    }
  }

  // Into the stage that was last taken.
  CKPY_DEVICE void fetch(const Row& row) {
    if (CKPY_SELDOM(!row.exists)) {
      clear_from(0);
    } else {
      fetch_elements(kX, row);
      if (this->has_second()) fetch_elements(kSecond, row);
      if (this->has_statistics()) {
        if (params_.form.centers) fetch_values(kMean, row);
        fetch_values(kInvStd, row);
      }
      // dsum is needed late in a turn, so the second cache is near enough.
      if (kIsBackward && params_.data[kDsum] != nullptr) this->prefetch_row(kDsum, row);
    }
    commit_copies();
    const GpuPlan& plan = params_.geometry;
    stage_at_ += plan.stage_bytes;
    if (stage_at_ == plan.stage_at + turns_ahead() * plan.stage_bytes) stage_at_ = plan.stage_at;
  }

  CKPY_DEVICE void fetch_elements(Tensor tensor, const Row& row) const {
    seat_.each_address(seat_.line(tensor, row), 0, kLoads, [&](int load, const char* address) {
      slot(tensor, load).fetch(address, keep_);
    });
  }

  CKPY_DEVICE void fetch_values(Tensor tensor, const Row& row) const {
    // A regular plan's are one aligned vector.
    using Piece =
        Words<Tile::kIsRegular ? smaller<int>(4, Tile::kRows * sizeof(T) / 4) : sizeof(T) / 4>;
    CKPY_UNROLL
    for (int index = 0; index < Tile::kRows; index += sizeof(Piece) / sizeof(T)) {
      copy_async(reinterpret_cast<Piece*>(&values(tensor)[index]),
                 reinterpret_cast<const Piece*>(seat_.statistic(tensor, row, index)), keep_);
    }
  }

  const CopyPolicy keep_{true};
  int stage_at_ = params_.geometry.stage_at;
};

// Forward's x, through registers, if the schedule looks ahead.
template <class Tile>
class EarlySupply : public DirectSupply<Tile, /*kIsBackward=*/false> {
  using Direct = DirectSupply<Tile, false>;
  using Row = typename Seat<Tile>::Row;
  using Elements = typename Tile::Elements;
  using Direct::looks_ahead;

 public:
  CKPY_DEVICE explicit EarlySupply(const Seat<Tile>& seat) : Direct(seat) {
    if (looks_ahead()) Direct::take(kX, seat.first_row(), x_);
  }

  CKPY_DEVICE void take(Tensor tensor, const Row& row, Elements (&into)[Tile::kLoads]) {
    if (tensor != kX) return Direct::take(tensor, row, into);
    if (!looks_ahead()) Direct::take(kX, row, x_);
    CKPY_UNROLL
    for (int load = 0; load < Tile::kLoads; ++load) into[load] = x_[load];
  }

  CKPY_DEVICE void go_on_from(const Row& row) {
    if (looks_ahead()) Direct::take(kX, this->seat_.row_after(row), x_);
  }

 private:
  Elements x_[Tile::kLoads];
};

#if defined(__HIP__)
// AMD has no wide asynchronous copy, and its loads return in order.
template <class Tile, bool kIsBackward>
using Supply = DirectSupply<Tile, kIsBackward>;
#else
template <class Tile, bool kIsBackward>
using Supply = Either<Tile::kWaiting == Waiting::kInShared, StagedSupply<Tile, kIsBackward>,
                      Either<Tile::kWaiting == Waiting::kInRegisters, EarlySupply<Tile>,
                             Either<Tile::kWaiting == Waiting::kInCache, CachedSupply<Tile>,
                                    DirectSupply<Tile, kIsBackward>>>>;
#endif

}  // namespace ckpy::rows
