// What forward and backward both keep in a thread: elements, parameters and statistics.
#pragma once

#include "gpu/rows/supply.hpp"

namespace ckpy::rows {

// Rounds values to elements, which then take half the registers until they are stored.
template <class X, int kSize, class T>
CKPY_DEVICE Vector<X, kSize> packed(const T* values) {
  if constexpr (kSize == 1) {
    return {narrow<X>(values[0])};
  } else if constexpr (sizeof(X) == 2) {
    return bit_cast<Vector<X, kSize>>(Fields<uint32_t, kSize / 2>::from(
        [&](int word) { return pack_pair(X{}, values[2 * word], values[2 * word + 1]); }));
  } else {
    return bit_cast<Vector<X, kSize>>(Fields<X, kSize>::from([&](int at) { return values[at]; }));
  }
}

// Where vectors that are being loaded are first needed. Until then they stay whole, or AMD's
// compiler would move their words apart right after each load, and wait for it there.
template <class X, int kSize, int kLoads>
CKPY_DEVICE void receive([[maybe_unused]] Vector<X, kSize> (&vectors)[kLoads]) {
#if defined(__HIP__)
  wait_for_loads();
  if constexpr (kSize > 1) {
    CKPY_UNROLL
    for (auto& vector : vectors) {
      constexpr int kWords = Vector<X, kSize>::kWords;  // no register takes a vector of one
      auto words = bit_cast<Either<kWords == 1, uint32_t, NativeWords<kWords>>>(vector);
      pin(words);
      vector = bit_cast<Vector<X, kSize>>(words);
    }
  }
#endif
}

// Between two passes. The compiler would otherwise keep what the first has widened, in twice the
// registers.
template <class X, int kSize, int kLoads>
CKPY_DEVICE void forget_widened([[maybe_unused]] Vector<X, kSize> (&vectors)[kLoads]) {
  if constexpr (sizeof(X) == 2 && kSize > 1) {
    CKPY_UNROLL
    for (int load = 0; load < kLoads; ++load) {
      CKPY_UNROLL
      for (int word = 0; word < kSize / 2; ++word) pin(vectors[load].pieces[0].word[word]);
    }
  }
}

// Scale or bias at a thread's positions. They are kept in registers, or else come from the first
// cache each time.
template <class Tile, Parameter kParameter, bool kKeeps>
class Coefficients {
 public:
  using T = typename Tile::T;
  static constexpr int kLoads = Tile::kLoads, kRun = Tile::kRun;

  CKPY_DEVICE explicit Coefficients(const Seat<Tile>& seat) : seat_(seat) {
    if constexpr (kKeeps) {
      if (data() == nullptr) {
        kept_ = Kept::from([](int) { return absent(); });
      } else {
        kept_ = seat.params.are_wide ? read_all<T>() : read_all<typename Tile::X>();
      }
    }
  }

  template <class Element>
  CKPY_DEVICE auto operator()(int load, typename Tile::Index first, Element) const {
    if constexpr (kKeeps) {
      return kept_[load];
    } else {
      using Run = Vector<Element, kRun>;
      Run run = kParameter == kScale ? packed<Element, kRun>(absent().field) : Run{};
      const char* address = data() + uint64_t(first + load * seat_.spacing()) * sizeof(Element);
      pin(address);  // as in Seat::each_address
      if (load < (data() == nullptr ? 0 : seat_.loads)) run = Run::load(address, Cache::kKeep);
      return run;
    }
  }

 private:
  using Kept = Fields<Fields<T, kRun>, kKeeps ? kLoads : 1>;

  CKPY_DEVICE static Fields<T, kRun> absent() {
    return Fields<T, kRun>::from([](int) { return T(kParameter == kScale); });
  }

  CKPY_DEVICE const char* data() const { return seat_.params.parameters[kParameter]; }

  template <class Element>
  CKPY_DEVICE Kept read_all() const {
    return Kept::from([&](int load) {
      const char* address = data() + uint64_t(seat_.position(load)) * sizeof(Element);
      const auto run = Vector<Element, kRun>::load(in_global_memory(address), Cache::kKeep);
      return Fields<T, kRun>::from([&](int at) { return T(run[at]); });
    });
  }

  const Seat<Tile>& seat_;
  Kept kept_;
};

template <class Tile, class Stage>
class Affine {
  // Only backward's runs stay. Without an activation it needs no bias, and may have room for scale
  // beside the gradient and the two sums.
  static constexpr int kBytes =
      Tile::kLoads * Tile::kRun * sizeof(typename Tile::T) * (Tile::kHolds ? 2 : 4);
  static constexpr bool kKeeps =
      Tile::kRun == 1 || (Tile::kStays && Tile::kIsRegular && !Stage::kActivates && kBytes <= 384);

 public:
  CKPY_DEVICE explicit Affine(const Seat<Tile>& seat) : seat_(seat), scales_(seat), biases_(seat) {}

  // Calls `visit(load, scale, bias)` for the first `loads`, and perhaps for more.
  template <class Visit>
  CKPY_DEVICE void each_load(int loads, Visit visit) const {
    // A branch on the type at each load would make it wait for the one before.
    if constexpr (!kKeeps && sizeof(typename Tile::X) == 2) {
      if (!seat_.params.are_wide) return each_load_as(typename Tile::X{}, loads, visit);
    }
    each_load_as(typename Tile::T{}, loads, visit);
  }

 private:
  template <class Element, class Visit>
  CKPY_DEVICE void each_load_as(Element type, int loads, Visit visit) const {
    // Kept from turn to turn, the addresses would take too many registers.
    auto position = seat_.first_position;
    if constexpr (!kKeeps) pin(position);
    auto next_scale = scales_(0, position, type), next_bias = biases_(0, position, type);
    CKPY_UNROLL
    for (int load = 0; load < Tile::kLoads; ++load) {
      if (Tile::may_stop_at(load) && load >= loads) break;
      const auto scale = next_scale, bias = next_bias;
      if (load + 1 < Tile::kLoads)  // since no load moves ahead of a branch
        next_scale = scales_(load + 1, position, type),
        next_bias = biases_(load + 1, position, type);
      visit(load, scale, bias);
    }
  }

  const Seat<Tile>& seat_;
  const Coefficients<Tile, kScale, kKeeps> scales_;
  const Coefficients<Tile, kBias, kKeeps> biases_;
};

// The sums over a team's chunk of each row: of the distances from a shift, and then of their
// squares. Without `kShifts` that is 0. Past a row's end, x is 0 and stays so.
template <bool kShifts, class Tile, class T = typename Tile::T>
CKPY_DEVICE Fields<T, 2 * Tile::kRows> sums_about(const Fields<T, Tile::kRows>& shift,
                                                  const Seat<Tile>& seat,
                                                  Exchange<Tile::kBlock>& exchange,
                                                  typename Tile::Elements (&x)[Tile::kLoads]) {
  constexpr int kRows = Tile::kRows;
  const int loads = afresh(seat.loads);
  Fields<T, 2 * kRows> sums{};
  CKPY_UNROLL
  for (int load = 0; load < Tile::kLoads; ++load) {
    if (!kShifts && Tile::may_stop_at(load) && load >= loads) break;
    CKPY_UNROLL
    for (int at = 0; at < Tile::kVector; ++at) {
      const int row = at % kRows;
      const T distance = kShifts && load < loads ? x[load][at] - shift[row] : x[load][at];
      sums[row] += distance;
      sums[kRows + row] = fma(distance, distance, sums[kRows + row]);
    }
  }
  forget_widened(x);
  return exchange.sum(sums, seat.params.geometry.team);
}

// The means of the team's chunk of each row, and then the squared distances from them.
template <class Tile, class T = typename Tile::T>
CKPY_DEVICE Fields<T, 2 * Tile::kRows> moments_of(const Seat<Tile>& seat,
                                                  Exchange<Tile::kBlock>& exchange,
                                                  typename Tile::Elements (&x)[Tile::kLoads]) {
  constexpr int kRows = Tile::kRows;
  const Params<T>& params = seat.params;
  const bool centers = params.form.centers;
  const T share =
      seat.phase() == Phase::kWhole ? params.share : one_over_count(T(seat.chunk_size()));
  Fields<T, kRows> shift{};
  Fields<T, 2 * kRows> sums = sums_about<false>(shift, seat, exchange, x);
  CKPY_NO_UNROLL
  for (int attempt = 1; centers && attempt < kMostAttempts; ++attempt) {
    bool cancels = false;
    shift.for_each([&](T& mean, int row) {
      const bool holds = is_well_centered(sums[row], sums[kRows + row], share);
      mean = holds ? mean : finite_or_0(fma(sums[row], share, mean));
      cancels |= !holds;
    });
    if (!exchange.any(cancels, params.geometry.team)) break;
    sums = sums_about<true>(shift, seat, exchange, x);
  }
  CKPY_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const T step = centers ? sums[row] * share : 0;
    if (centers) sums[kRows + row] = fma(-sums[row], step, sums[kRows + row]);
    sums[row] = shift[row] + step;
  }
  return sums;
}

// Takes the statistics of whole rows, or reads those of long ones. In the phase that only finds
// the moments of a chunk, it posts them and returns false.
template <class Tile>
CKPY_DEVICE bool find_statistics(const Seat<Tile>& seat, const typename Seat<Tile>::Row& row,
                                 Exchange<Tile::kBlock>& exchange,
                                 typename Tile::Elements (&x)[Tile::kLoads],
                                 RowStatistics<Tile>& statistics) {
  using T = typename Tile::T;
  const Params<T>& params = seat.params;
  if (seat.phase() > Phase::kMoments) {
    statistics = {};
    if (row.exists)
      statistics.for_each([&](auto& one, int index) { one = seat.state(row, index).statistics; });
    return true;
  }
  const auto moments = moments_of(seat, exchange, x);
  if (seat.phase() == Phase::kMoments) return seat.post_chunk(row, moments), false;
  statistics.for_each([&](auto& one, int index) {
    const T variance = moments[Tile::kRows + index] * params.share;
    one = Statistics<T>::of(moments[index], row.exists ? variance : infinity<T>(), params.epsilon);
  });
  return true;
}

}  // namespace ckpy::rows
