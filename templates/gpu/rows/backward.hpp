// Layer and RMS norm, backward. A block stays for many turns, and meanwhile each thread adds up
// dscale and dbias at its own positions.
#pragma once

#include "gpu/rows/values.hpp"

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

  // For a rolled loop over all indices. Registers move up, since they cannot be indexed.
  CKPY_DEVICE Run take(int index) {
    if constexpr (Tile::kHolds) {
      return get(index);
    } else {
      const Run first = runs_[0];
      CKPY_UNROLL
      for (int next = 1; next < kRuns; ++next) runs_[next - 1] = runs_[next];
      return first;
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

// Leaves the block's sums in its group's line of the partials.
template <class Tile>
CKPY_DEVICE void post_partials(const Seat<Tile>& seat, Exchange<Tile::kBlock>& exchange,
                               Partials<Tile>& partials) {
  using T = typename Tile::T;
  const Params<T>& params = seat.params;
  CKPY_NO_UNROLL
  for (int index = 0; index < 2 * Tile::kLoads; ++index) {
    auto run = partials.take(index);
    const bool is_dbias = index >= Tile::kLoads;
    const int load = index - is_dbias * Tile::kLoads;
    T* const line = is_dbias ? params.partials[1] : params.partials[0];
    if (line == nullptr) continue;
    run = exchange.sum(run, params.geometry.peers);
    if (seat.peer != 0 || load >= seat.loads) continue;
    auto& posted = global(reinterpret_cast<Bundle<T, Tile::kRun>*>(
        line + seat.group * params.geometry.position_pitch + seat.position(load)));
    if (params.first_row > 0) run = run + posted;  // earlier batches of long rows
    posted = {run};
  }
}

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
  const Supply<Tile, /*kIsBackward=*/true> supply(seat);
  const Affine<Tile> affine(seat);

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
    if (params.data[kResult] == nullptr) return;

    forget_widened(x);
    // dsum takes dy's registers, and arrives while the team adds up.
    const bool adds = params.data[kDsum] != nullptr && params.phase != Phase::kProjection;
    if (adds) seat.load(kDsum, row, dy);
    Fields<Projection<T>, kRows> projections{};
    if (params.phase != Phase::kApply) {
      sums = exchange.sum(sums, params.geometry.team);
      projections.for_each([&](auto& one, int index) {
        one = {params.form.centers ? sums[index] * params.share : 0,
               sums[kRows + index] * params.share};
      });
    } else if (row.exists) {
      projections.for_each([&](auto& one, int index) { one = seat.state(row, index).projection; });
    }

    receive(dy);
    if (params.phase == Phase::kProjection) return seat.post_chunk(row, sums);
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

  if (params.phase == Phase::kWhole || params.phase == Phase::kApply)
    post_partials(seat, exchange, partials);
}

}  // namespace ckpy::rows
