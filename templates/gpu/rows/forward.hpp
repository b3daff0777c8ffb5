// Layer and RMS norm, forward.
#pragma once

#include "gpu/rows/values.hpp"

namespace ckpy::rows {

// The scale and bias that a thread may have in flight.
#if defined(__HIP__)
constexpr int kParameterBytes = 256;
#else
constexpr int kParameterBytes = 128;
#endif

template <class Tile, class Stage>
CKPY_DEVICE void forward(const Params<typename Tile::T>& params) {
  using X = typename Tile::X;
  using T = typename Tile::T;
  using Elements = typename Tile::Elements;
  constexpr int kLoads = Tile::kLoads, kVector = Tile::kVector;
  const Seat<Tile> seat(params);
  const typename Stage::Function activation(params.args);
  Exchange<Tile::kBlock> exchange(params.geometry.post_bytes);
  await_earlier_kernels();
  Supply<Tile, /*kIsBackward=*/false> supply(seat);
  const Affine<Tile, Stage> affine(seat);

  seat.each_turn([&](const auto& row) {
    Elements x[kLoads];
    supply.take(kX, row, x);
    if (supply.has_second()) {
      Elements addend[kLoads];
      supply.take(kPreAdd, row, addend);
      receive(x), receive(addend);
      CKPY_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        const auto sum =
            Fields<T, kVector>::from([&](int at) { return x[load][at] + addend[load][at]; });
        x[load] = packed<X, kVector>(sum.field);
      }
      if (params.data[kSum] != nullptr && seat.phase() != Phase::kMoments)
        seat.store(seat.line(kSum, row), x);
    }
    supply.go_on_from(row);
    receive(x);

    RowStatistics<Tile> statistics;
    if (!find_statistics(seat, row, exchange, x, statistics)) return;

    // No load of a parameter moves ahead of a store, so the stores bound the registers that those
    // take. But on AMD it would also wait for the store.
    T y[kLoads * kVector];
    const auto result = seat.line(kResult, row);
    int stored = 0;
    const int loads = Stage::kIsRolled ? kLoads : result.loads;
    affine.each_load(loads, [&](int load, auto scale, auto bias) {
      CKPY_UNROLL
      for (int at = 0; at < kVector; ++at) {
        const T unit = statistics[at % Tile::kRows].normalized(x[load][at]);
        const T z = fma(unit, scale[at % Tile::kRun], bias[at % Tile::kRun]);
        if constexpr (Stage::kIsRolled) {
          y[load * kVector + at] = z;
        } else {
          y[load * kVector + at] = activation(z);
        }
      }
      if constexpr (!Stage::kIsRolled) {
        constexpr int kBurst =
            Tile::kRun == 1 ? kLoads : larger<int>(1, kParameterBytes / (2 * sizeof(scale)));
        const int end = load + 1;
        x[load] = packed<X, kVector>(y + load * kVector);
        if (end % kBurst == 0 || end == kLoads || Tile::may_stop_at(end))
          seat.store(result, x, stored, end), stored = end;
      }
    });
    if constexpr (Stage::kIsRolled) {
      transform_rolled(y, y, [&](T, T z) { return activation(z); });
      CKPY_UNROLL
      for (int load = 0; load < kLoads; ++load) x[load] = packed<X, kVector>(y + load * kVector);
      seat.store(result, x);
    }

    if (row.exists && seat.member == 0 && seat.chunk == 0 && params.data[kInvStd] != nullptr) {
      statistics.for_each([&](const auto& one, int index) {
        if (params.form.centers) store_element(seat.statistic(kMean, row, index), one.mean);
        store_element(seat.statistic(kInvStd, row, index), one.inv_std);
      });
    }
  });
}

}  // namespace ckpy::rows
