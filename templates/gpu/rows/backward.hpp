// Layer and RMS norm, backward. A block stays for many turns, and meanwhile each thread adds up
// dscale and dbias at its own positions.
#pragma once

#include "gpu/rows/partials.hpp"
#include "gpu/rows/values.hpp"

namespace ckpy::rows {

template <class Tile, class Stage>
CKPY_DEVICE void backward(const Params<typename Tile::T>& params) {
  using X = typename Tile::X;
  using T = typename Tile::T;
  using Elements = typename Tile::Elements;
  constexpr int kLoads = Tile::kLoads, kVector = Tile::kVector;
  constexpr int kRows = Tile::kRows, kRun = Tile::kRun;
  const Seat<Tile> seat(params);
  const typename Stage::Function activation(params.args);
  Exchange<Tile::kBlock> exchange(params.geometry.post_bytes);
  Partials<Tile> partials(2 * params.geometry.post_bytes);
  await_earlier_kernels();
  Supply<Tile, /*kIsBackward=*/true> supply(seat);
  const Affine<Tile, Stage> affine(seat);

  seat.each_turn([&](const auto& row) {
    Elements x[kLoads], dy[kLoads];
    supply.take(kX, row, x), supply.take(kDy, row, dy);
    RowStatistics<Tile> statistics = supply.take_statistics(row);
    supply.go_on_from(row);
    receive(x), receive(dy);
    if (!supply.has_statistics() && !find_statistics(seat, row, exchange, x, statistics)) return;

    const auto unit = [&](int load, int at) {
      return statistics[at % kRows].normalized(x[load][at]);
    };
    // First the gradient before the activation, and then that times scale.
    T w[kLoads * kVector];
    if constexpr (Stage::kIsRolled) {
      T z[kLoads * kVector];
      affine.each_load(kLoads, [&](int load, auto scale, auto bias) {
        CKPY_UNROLL
        for (int at = 0; at < kVector; ++at) {
          w[load * kVector + at] = dy[load][at];
          z[load * kVector + at] = fma(unit(load, at), scale[at % kRun], bias[at % kRun]);
        }
      });
      transform_rolled(w, z, [&](T value, T before) { return activation.gradient(before, value); });
    }

    const int loads = afresh(row.loads);
    Fields<T, 2 * kRows> sums{};
    affine.each_load(loads, [&](int load, auto scale, auto bias) {
      auto dscale = partials.get(load), dbias = partials.get(kLoads + load);
      CKPY_UNROLL
      for (int at = 0; at < kVector; ++at) {
        T& gradient = w[load * kVector + at];
        const T normalized = unit(load, at);
        if constexpr (!Stage::kIsRolled) {
          gradient = activation.gradient(fma(normalized, scale[at % kRun], bias[at % kRun]),
                                         T(dy[load][at]));
        }
        if (Stage::kActivates && load >= loads) gradient = 0;
        dscale[at % kRun] = fma(gradient, normalized, dscale[at % kRun]);
        dbias[at % kRun] += gradient;
        gradient *= scale[at % kRun];
        sums[at % kRows] += gradient;
        sums[kRows + at % kRows] = fma(gradient, normalized, sums[kRows + at % kRows]);
      }
      partials.set(load, dscale), partials.set(kLoads + load, dbias);
    });
    if (!Tile::kIsRegular && params.data[kResult] == nullptr) return;

    if constexpr (!Tile::kIsRegular || Stage::kActivates || kLoads * kVector > 24)
      forget_widened(x);
    // dsum takes dy's registers, and arrives while the team adds up.
    const bool adds = params.data[kDsum] != nullptr && seat.phase() != Phase::kProjection;
    if (adds) seat.load(kDsum, row, dy);
    Fields<Projection<T>, kRows> projections{};
    if (seat.phase() != Phase::kApply) {
      sums = exchange.sum(sums, params.geometry.team);
      projections.for_each([&](auto& one, int index) {
        one = {params.form.centers ? sums[index] * params.share : 0,
               sums[kRows + index] * params.share};
      });
    } else if (row.exists) {
      projections.for_each([&](auto& one, int index) { one = seat.state(row, index).projection; });
    }

    receive(dy);
    if (seat.phase() == Phase::kProjection) return seat.post_chunk(row, sums);
    const auto finish = [&](auto with_dsum) {
      CKPY_UNROLL
      for (int load = 0; load < kLoads; ++load) {
        const auto dx = Fields<T, kVector>::from([&](int at) {
          const T own = projections[at % kRows].dx(w[load * kVector + at], unit(load, at),
                                                   statistics[at % kRows].inv_std);
          return with_dsum(own, load, at);
        });
        x[load] = packed<X, kVector>(dx.field);
      }
    };
    if (adds) {
      finish([&](T dx, int load, int at) { return dx + dy[load][at]; });
    } else {
      finish([](T dx, int, int) { return dx; });
    }
    seat.store(seat.line(kResult, row), x);
  });

  const bool has_sums = params.partials[0] != nullptr || params.partials[1] != nullptr;
  if (has_sums && (seat.phase() == Phase::kWhole || seat.phase() == Phase::kApply))
    post_partials(seat, partials);
}

}  // namespace ckpy::rows
