// A thread's place in a layer or RMS norm: its positions, which never change, and its rows, which
// change each turn.
#pragma once

#include "gpu/rows/exchange.hpp"

namespace ckpy::rows {

// A row that fits in its team's registers is read once. A longer one is cut into chunks, and takes
// a launch for each sum over it, and one to apply them.
enum class Phase : int32_t { kWhole, kMoments, kProjection, kApply };
enum class Chore : int32_t { kPackParameters, kMergeChunks, kMergeGroups };

template <class T>
struct RowState {
  Statistics<T> statistics;
  Projection<T> projection;
};

template <class T>
struct Params {
  char* data[kTensors];
  const char* parameters[2];  // contiguous and aligned, or null
  int32_t are_wide;           // whether those are T, and not like x
  T* partials[2];             // of dscale and dbias, as [group][position]; or null
  Fields<T, 2>* chunk_states;
  RowState<T>* row_states;
  int64_t first_row, end_row;
  T epsilon, share;  // 1 / length
  Phase phase;
  Chore chore;
  int32_t chunk_length;
  GpuPlan geometry;
  Form form;
  Args args;
};

// What launches need to know of a tile.
struct TileShape {
  int block, rows, positions;  // the last two are one thread's
  int item_bytes, run;
};

// A vector is a run of positions in one row; or, in columns, one position of several rows.
template <class X_, class T_, Layout kLayout_, int kBlock_, int kVector_, int kLoads_, bool kHolds_,
          bool kIsBackward, bool kIsRegular_ = false>
struct Tile {
  using X = X_;
  using T = T_;
  static constexpr Layout kLayout = kLayout_;
  static constexpr int kBlock = kBlock_, kVector = kVector_, kLoads = kLoads_;
  static constexpr int kRows = kLayout == Layout::kColumns ? kVector : 1, kRun = kVector / kRows;
  static constexpr bool kHolds = kHolds_, kIsNested = kLayout == Layout::kStrided;
  static constexpr bool kStays = stays(kRun, kIsBackward);
  static constexpr TileShape kShape{kBlock, kRows, kLoads* kRun, sizeof(X), kRun};
  static constexpr Waiting kWaiting = waiting_of(kLayout, kVector, kIsBackward);
  // The same tile, for a plan that is regular. A turn is a chain of waits, to which each branch on
  // the plan adds, so this form knows the answers.
  using Regular = Tile<X, T, kLayout, kBlock, kVector, kLoads, kHolds, kIsBackward, true>;
  static constexpr bool kIsRegular = kIsRegular_;
  static constexpr int kSureLoads = kIsRegular ? sure_loads(kVector, kLoads) : 0;
  using Elements = Vector<X, kVector>;
  using Index = Either<kIsNested, int64_t, uint32_t>;

  CKPY_DEVICE static bool may_stop_at(int load) {
    return !kStays && rows::may_stop_at(load, kLoads);
  }
};

template <class Function_, bool kActivates_, bool kIsRolled_>
struct Stage {
  using Function = Function_;
  static constexpr bool kActivates = kActivates_, kIsRolled = kIsRolled_;
};

// For what a kernel reads of its parameters' pointers.
template <class Value>
CKPY_DEVICE Value& global(Value* pointer) {
  return *in_global_memory(pointer);
}

// Makes the compiler have a value in registers here, and forget where it came from.
template <class Value>
CKPY_DEVICE void pin([[maybe_unused]] Value& value) {
#if defined(__HIP_DEVICE_COMPILE__)
  asm volatile("" : "+v"(value));
#elif defined(__CUDA_ARCH__)
  if constexpr (sizeof(Value) == 4) asm volatile("" : "+r"(value));
  if constexpr (sizeof(Value) == 8) {
    asm volatile("" : "+l"(value));
    __builtin_assume(__isGlobal(value));
  }
#endif
}

// On AMD each comparison that is kept for later takes two of the few scalar registers.
CKPY_DEVICE int afresh(int count) {
#if defined(__HIP__)
  pin(count);
#endif
  return count;
}

template <class Tile>
class Seat {
 public:
  using T = typename Tile::T;
  using Index = typename Tile::Index;
  using Elements = typename Tile::Elements;
  static constexpr int kLoads = Tile::kLoads, kRows = Tile::kRows, kRun = Tile::kRun;
  static constexpr int kLoops = Tile::kIsRegular ? regular_loops(kRun) : kGpuRowLoops;

  // The first of a thread's rows in one turn.
  struct Row {
    Index index;
    bool exists;
    int loads;  // that have data
    Either<Tile::kIsNested, Walk<kTensors>::Place, Fields<uint32_t, kLoops>> place;
  };

  const Params<T>& params;
  const int member, peer;
  const uint32_t group, chunk;
  const Index first_position;
  const int loads;  // that lie within a row

  CKPY_DEVICE explicit Seat(const Params<T>& params)
      : params(params),
        member(params.geometry.team.rank_of(thread_index())),
        peer(params.geometry.peers.rank_of(thread_index())),
        group(Tile::kIsRegular ? block_index() : params.geometry.chunks.quotient(block_index())),
        chunk(Tile::kIsRegular ? 0 : block_index() - group * params.geometry.chunks.value),
        first_position(Index(chunk) * params.chunk_length + member * kRun),
        loads((chunk_size() - member * kRun + spacing() - 1) >> params.geometry.spacing_shift) {
    if constexpr (Tile::kIsNested) {
      CKPY_UNROLL
      for (int load = 0; load < kLoads; ++load)
        places_[load] = params.form.positions.at(position(load));
    }
  }

  CKPY_DEVICE Phase phase() const { return Tile::kIsRegular ? Phase::kWhole : params.phase; }

  CKPY_DEVICE int chunk_size() const {
    if constexpr (Tile::kIsRegular) return int(params.form.length);
    const Index rest = Index(params.form.length) - Index(chunk) * params.chunk_length;
    return int(smaller(rest, Index(params.chunk_length)));
  }

  CKPY_DEVICE int spacing() const { return params.geometry.spacing; }

  // Past the row's end, it is one that can be read.
  CKPY_DEVICE Index position(int load) const {
    return load < Tile::kSureLoads || load < loads ? first_position + load * spacing() : 0;
  }

  // Calls `visit(row)` for each turn, in every thread of the block.
  template <class Visit>
  CKPY_DEVICE void each_turn(Visit visit) const {
    // With a loop, all that can be moved out of it would come before the first load.
    if constexpr (!Tile::kStays) return visit(first_row());
    CKPY_NO_UNROLL
    for (Index first = first_of_block(); first < Index(params.end_row); first += turn_stride())
      visit(row_at(first + peer * kRows));
  }

  CKPY_DEVICE Row first_row(int turn = 0) const {
    return row_at(first_of_block() + peer * kRows + turn * turn_stride());
  }
  CKPY_DEVICE Row row_after(const Row& row, int turns = 1) const {
    return row_at(row.index + turns * turn_stride());
  }

  // Where a thread's loads of one row lie in one tensor.
  struct Line {
    Tensor tensor;
    char* first;
    int64_t stride;
    int loads;
  };

  CKPY_DEVICE Line line(Tensor tensor, const Row& row) const {
    char* const start = params.data[tensor] + offset(tensor, row);
    if constexpr (Tile::kIsNested) return {tensor, start, 0, afresh(row.loads)};
    const int64_t step =
        kRun > 1 ? sizeof(typename Tile::X) : params.form.positions.step(model(tensor));
    const int64_t stride = Tile::kIsRegular
                               ? params.geometry.load_stride * int64_t(sizeof(typename Tile::X))
                               : step * spacing();
    return {tensor, start + first_position * step, stride, afresh(row.loads)};
  }

  // Loads past the data give zeros.
  CKPY_DEVICE void load(Tensor tensor, const Row& row, Elements (&into)[kLoads]) const {
    CKPY_UNROLL
    for (Elements& elements : into) elements = {};
    each_address(line(tensor, row), 0, kLoads, [&](int load, const char* address) {
      into[load] = Elements::load(address, Cache::kKeep);
    });
  }

  CKPY_DEVICE void store(const Line& line, const Elements (&from)[kLoads], int begin = 0,
                         int end = kLoads) const {
    each_address(line, begin, end, [&](int load, char* address) {
      if constexpr (Tile::kVector == 1) {
        global(reinterpret_cast<typename Tile::X*>(address)) = from[load].element;
      } else {
        global(reinterpret_cast<Elements*>(address)) = from[load];
      }
    });
  }

  // Of the thread's `index`-th row.
  CKPY_DEVICE char* statistic(Tensor tensor, const Row& row, int index) const {
    if constexpr (Tile::kIsRegular)
      return in_global_memory(params.data[tensor] + (uint64_t(row.index) + index) * sizeof(T));
    return in_global_memory(params.data[tensor] + offset(tensor, row) +
                            index * params.form.rows.step(tensor));
  }

  CKPY_DEVICE RowState<T>& state(const Row& row, int index) const {
    return global(params.row_states + (row.index - Index(params.first_row) + index));
  }

  // Leaves a pair of sums for each row, as [sum][row], where a further launch merges them.
  CKPY_DEVICE void post_chunk(const Row& row, const Fields<T, 2 * kRows>& sums) const {
    if (!row.exists || member != 0) return;
    CKPY_UNROLL
    for (int index = 0; index < kRows; ++index) {
      const int64_t slot = int64_t(row.index - Index(params.first_row) + index);
      global(params.chunk_states + slot * params.geometry.chunks.value +
             chunk) = {{sums[index], sums[kRows + index]}};
    }
  }

  // Calls `visit(load, address)` for those from `begin` to `end` that have data.
  template <class Visit>
  CKPY_DEVICE void each_address(const Line& line, int begin, int end, Visit visit) const {
    if (Tile::kSureLoads > 0 && CKPY_SELDOM(line.loads == 0)) return;
    char* next = line.first;
    CKPY_UNROLL
    for (int load = 0; load < kLoads; ++load, next += line.stride) {
      if (load < begin || load >= end) continue;
      char* address = next;
      if constexpr (Tile::kIsNested) address += places_[load].offset[line.tensor];
      // Otherwise the whole sum moves under the condition, which then takes a branch.
      pin(address);
      if (load < Tile::kSureLoads || load < line.loads) visit(load, in_global_memory(address));
    }
  }

 private:
  CKPY_DEVICE int turn_rows() const { return params.geometry.peers.size() * kRows; }
  CKPY_DEVICE Index turn_stride() const { return Index(params.geometry.groups) * turn_rows(); }
  CKPY_DEVICE Index first_of_block() const {
    return (Tile::kIsRegular ? 0 : Index(params.first_row)) + Index(group) * turn_rows();
  }

  // The tensor whose strides serve.
  CKPY_DEVICE static Tensor model(Tensor tensor) { return Tile::kIsRegular ? kX : tensor; }

  CKPY_DEVICE Row row_at(Index index) const {
    Row row;
    row.index = index, row.exists = index < Index(params.end_row);
    row.loads = row.exists ? loads : 0;
    if constexpr (Tile::kIsNested) {
      row.place = params.form.rows.at(row.exists ? index : 0);
    } else {
      CKPY_UNROLL
      for (int depth = 0; depth + 1 < kLoops; ++depth) {
        const Divisor& size = params.geometry.loop_sizes[depth];
        const uint32_t rest = size.quotient(index);
        row.place[depth] = index - rest * size.value;
        index = rest;
      }
      row.place[kLoops - 1] = index;
    }
    return row;
  }

  CKPY_DEVICE int64_t offset(Tensor tensor, const Row& row) const {
    if constexpr (Tile::kIsNested) {
      return row.place.offset[tensor];
    } else {
      int64_t bytes = 0;
      CKPY_UNROLL
      for (int depth = 0; depth < kLoops; ++depth)
        bytes += row.place[depth] * params.form.rows.loops[depth].stride[model(tensor)];
      return bytes;
    }
  }

  Walk<kTensors>::Place places_[Tile::kIsNested ? kLoads : 1];
};

}  // namespace ckpy::rows
