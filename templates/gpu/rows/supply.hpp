// How a turn's rows reach a thread: straight from memory, or else fetched during the turn before.
// Vectors then wait in shared memory, and single elements in registers. A thread reads only what
// it fetched itself.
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
    return kIsBackward && params_.data[kInvStd] != nullptr;
  }

  // x comes first. Loads past the data give zeros.
  CKPY_DEVICE void take(Tensor tensor, const Row& row, Elements (&into)[Tile::kLoads]) const {
    seat_.load(tensor, row, into);
  }

  CKPY_DEVICE RowStatistics<Tile> take_statistics(const Row& row) const {
    return statistics_from(row, [&](Tensor tensor, int index) {
      return load_element<T>(seat_.statistic(tensor, row, index));
    });
  }

  // Once all of a turn has been taken.
  CKPY_DEVICE void go_on_from(const Row&) const {}

 protected:
  template <class Read>
  CKPY_DEVICE RowStatistics<Tile> statistics_from(const Row& row, Read read) const {
    RowStatistics<Tile> statistics{};
    if (!has_statistics() || !row.exists) return statistics;
    statistics.for_each([&](auto& one, int index) {
      if (params_.form.centers) one.mean = read(kMean, index);
      one.inv_std = read(kInvStd, index);
    });
    return statistics;
  }

  const Seat<Tile>& seat_;
  const Params<T>& params_;
};

// Through shared memory, if the schedule looks ahead.
template <class Tile, bool kIsBackward>
class StagedSupply : public DirectSupply<Tile, kIsBackward> {
  using Direct = DirectSupply<Tile, kIsBackward>;
  using T = typename Tile::T;
  using Row = typename Seat<Tile>::Row;
  using Elements = typename Tile::Elements;
  using Value = Words<sizeof(T) / 4>;
  using Direct::params_;
  using Direct::seat_;
  static constexpr int kLoads = Tile::kLoads;

 public:
  CKPY_DEVICE explicit StagedSupply(const Seat<Tile>& seat) : Direct(seat) {
    if (!params_.geometry.looks_ahead) return;
    clear_from(seat.loads);
    fetch(seat.first_row());
  }

  CKPY_DEVICE void take(Tensor tensor, const Row& row, Elements (&into)[kLoads]) const {
    if (!params_.geometry.looks_ahead) return Direct::take(tensor, row, into);
    if (tensor == kX) wait_for_copies<0>();
    CKPY_UNROLL
    for (int load = 0; load < kLoads; ++load) into[load] = slot(tensor, load);
  }

  CKPY_DEVICE RowStatistics<Tile> take_statistics(const Row& row) const {
    if (!params_.geometry.looks_ahead) return Direct::take_statistics(row);
    return this->statistics_from(
        row, [&](Tensor tensor, int index) { return bit_cast<T>(value_slot(tensor, index)); });
  }

  CKPY_DEVICE void go_on_from(const Row& row) const {
    if (params_.geometry.looks_ahead) fetch(seat_.row_after(row));
  }

 private:
  CKPY_DEVICE Elements& slot(Tensor tensor, int load) const {
    return slots_[(tensor * kLoads + load) * Tile::kBlock];
  }

  // Slots that no copy fills hold zeros, so that taking them needs no condition.
  CKPY_DEVICE void clear_from(int first) const {
    CKPY_NO_UNROLL
    for (int load = larger(first, 0); load < kLoads; ++load) {
      slot(kX, load) = {};
      if (this->has_second()) slot(kSecond, load) = {};
    }
  }

  CKPY_DEVICE Value& value_slot(Tensor tensor, int index) const {
    constexpr int kElementBytes = 2 * kLoads * Tile::kBlock * sizeof(Elements);
    const int line = (tensor - kMean) * Tile::kRows + index;
    return shared_array<Value>(params_.geometry.stage_at +
                               kElementBytes)[line * Tile::kBlock + thread_index()];
  }

  CKPY_DEVICE void fetch(const Row& row) const {
    if (CKPY_SELDOM(!row.exists)) return clear_from(0);
    const CopyPolicy keep(true);
    const auto fetch_elements = [&](Tensor tensor) {
      seat_.each_address(seat_.line(tensor, row), 0, kLoads, [&](int load, const char* address) {
        slot(tensor, load).fetch(address, keep);
      });
    };
    const auto fetch_values = [&](Tensor tensor) {
      CKPY_UNROLL
      for (int index = 0; index < Tile::kRows; ++index) {
        const char* address = seat_.statistic(tensor, row, index);
        copy_async(&value_slot(tensor, index), reinterpret_cast<const Value*>(address), keep);
      }
    };
    fetch_elements(kX);
    if (this->has_second()) fetch_elements(kSecond);
    if (this->has_statistics()) {
      if (params_.form.centers) fetch_values(kMean);
      fetch_values(kInvStd);
    }
    commit_copies();
    // dsum is needed late in a turn, so the second cache is near enough.
    if (kIsBackward && params_.data[kDsum] != nullptr)
      seat_.each_address(seat_.line(kDsum, row), 0, kLoads,
                         [](int, const char* at) { prefetch(at); });
  }

  Elements* const slots_ = shared_array<Elements>(params_.geometry.stage_at) + thread_index();
};

// Forward's x, through registers, if the schedule looks ahead. An element may be too small to copy
// asynchronously.
template <class Tile>
class EarlySupply : public DirectSupply<Tile, /*kIsBackward=*/false> {
  using Direct = DirectSupply<Tile, false>;
  using Row = typename Seat<Tile>::Row;
  using Elements = typename Tile::Elements;
  using Direct::params_;

 public:
  CKPY_DEVICE explicit EarlySupply(const Seat<Tile>& seat) : Direct(seat) {
    if (params_.geometry.looks_ahead) Direct::take(kX, seat.first_row(), x_);
  }

  CKPY_DEVICE void take(Tensor tensor, const Row& row, Elements (&into)[Tile::kLoads]) {
    if (tensor != kX) return Direct::take(tensor, row, into);
    if (!params_.geometry.looks_ahead) Direct::take(kX, row, x_);
    CKPY_UNROLL
    for (int load = 0; load < Tile::kLoads; ++load) into[load] = x_[load];
  }

  CKPY_DEVICE void go_on_from(const Row& row) {
    if (params_.geometry.looks_ahead) Direct::take(kX, this->seat_.row_after(row), x_);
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
using Supply =
    Either<gains_from_looking_ahead(Tile::kLayout, Tile::kVector, Tile::kHolds, kIsBackward),
           Either<Tile::kVector == 1, EarlySupply<Tile>, StagedSupply<Tile, kIsBackward> >,
           DirectSupply<Tile, kIsBackward> >;
#endif

}  // namespace ckpy::rows
