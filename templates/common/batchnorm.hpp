// Batchnorm's per-channel arithmetic: all that happens between a pass over the data and the next.
#pragma once

#include "common/combiners.hpp"

namespace ckpy {

// One channel of the per-channel tensors.
template <class T, bool kConverts>
struct Channel {
  const Args& args;
  const Offsets& at;

  // The last of the roles that is present. It chooses among addresses, since an index that is not
  // constant would move the offsets out of registers.
  template <class... Roles>
  CKPY_INLINE T read(int role, Roles... preferred) const {
    const char* address = args.data[role] + at.of[role];
    int dtype = args.dtype[role];
    [[maybe_unused]] const auto prefer = [&](const char* data, int64_t offset, int its_dtype) {
      if (data != nullptr) address = data + offset, dtype = its_dtype;
    };
    (prefer(args.data[preferred], at.of[preferred], args.dtype[preferred]), ...);
    return kConverts ? load_real<T>(address, dtype) : load_element<T>(address);
  }
  CKPY_INLINE T read_or(int role, T absent) const { return args.has(role) ? read(role) : absent; }
  CKPY_INLINE void write(int role, T value) const {
    if (kConverts) return args.write(role, at, value);
    if (args.has(role)) store_element(args.data[role] + at.of[role], value);
  }
};

// Calls `use(channel)`. A branch on each tensor's dtype would be much of a small problem's time.
template <class T, class Use>
CKPY_INLINE auto with_channel(const Args& args, const Offsets& at, Use use) {
  if (args.converts_channels) return use(Channel<T, true>{args, at});
  return use(Channel<T, false>{args, at});
}

// y = (x - mean) * gain + bias. Folding the mean into the bias would cancel when it is large.
template <class T>
struct Normalization {
  T mean, gain, bias;

  CKPY_INLINE T operator()(T x) const { return fma(x - mean, gain, bias); }
};

template <class T>
CKPY_INLINE T inverse_deviation(const Args& args, T variance) {
  return 1 / sqrt(variance + T(args.scalar[CKPY_EPSILON]));
}

// What infer and backward are given for one channel.
template <class T>
struct GivenStatistics {
  Normalization<T> normalize;
  T inv_std;

  CKPY_INLINE static GivenStatistics read(const Args& args, const Offsets& at) {
    T scale, bias, mean, spread;
    with_channel<T>(args, at, [&](auto channel) {
      scale = channel.read_or(CKPY_SCALE, 1), bias = channel.read_or(CKPY_BIAS, 0);
      // Forward under CKPY_USE_GLOBAL_STATS runs as infer, on the running statistics.
      mean = channel.read(CKPY_MEAN, CKPY_RUNNING_MEAN);
      spread = channel.read(CKPY_INV_STD, CKPY_VAR, CKPY_RUNNING_VAR);
    });
    const bool inverted = !args.has(CKPY_VAR) && !args.has(CKPY_RUNNING_VAR);
    const T inv_std = inverted ? spread : inverse_deviation(args, spread);
    return {{mean, scale * inv_std, bias}, inv_std};
  }

  // Whether an infer kernel owes its caller forward's MEAN and INV_STD.
  CKPY_INLINE static bool are_returned(const Args& args) {
    return args.has(CKPY_RUNNING_MEAN) && args.has(CKPY_MEAN);
  }

  CKPY_INLINE void write(const Args& args, const Offsets& at) const {
    args.write(CKPY_MEAN, at, normalize.mean);
    args.write(CKPY_INV_STD, at, inv_std);
  }
};

// The array of a statistic for infer, or for forward under CKPY_USE_GLOBAL_STATS.
CKPY_INLINE const char* given_means(const Args& args) {
  return args.has(CKPY_RUNNING_MEAN) ? args.data[CKPY_RUNNING_MEAN] : args.data[CKPY_MEAN];
}
CKPY_INLINE const char* given_variances(const Args& args) {
  return args.has(CKPY_RUNNING_VAR) ? args.data[CKPY_RUNNING_VAR] : args.data[CKPY_VAR];
}

// One channel's, where Args::infers_from_arrays. To read them takes four loads and no wait.
template <class T>
struct InferInputs {
  T scale, bias, mean, variance;

  // A branch around the loads would let the compiler put others ahead of them.
  CKPY_INLINE static InferInputs read_if(bool wanted, const Args& args, int64_t channel) {
    const auto from = [&](const char* array, T absent = 0) {
      const bool reads = wanted & (array != nullptr);
      return reads ? load_element<T>(array + channel * sizeof(T)) : absent;
    };
    return {from(args.data[CKPY_SCALE], 1), from(args.data[CKPY_BIAS]), from(given_means(args)),
            from(given_variances(args))};
  }

  CKPY_INLINE Normalization<T> normalization(const Args& args) const {
    return {mean, scale * inverse_deviation(args, variance), bias};
  }
};

// What forward is given for one channel. It is read early, so its latency hides behind the data.
template <class T>
struct ForwardParameters {
  T scale, bias, running_mean, running_var;

  CKPY_INLINE static ForwardParameters read(const Args& args, const Offsets& at) {
    return with_channel<T>(args, at, [](auto channel) -> ForwardParameters {
      return {channel.read_or(CKPY_SCALE, 1), channel.read_or(CKPY_BIAS, 0),
              channel.read_or(CKPY_RUNNING_MEAN, 0), channel.read_or(CKPY_RUNNING_VAR, 0)};
    });
  }

  // Several blocks may finish a channel; exactly one of them `writes`.
  CKPY_INLINE Normalization<T> finish(const Args& args, const Offsets& at, MomentState<T> batch,
                                      bool writes) const {
    const T variance = batch.variance(larger(batch.count, T(1)));
    const T inv_std = inverse_deviation(args, variance);
    if (writes) {
      const bool corrected = args.option[CKPY_UNBIASED] && batch.count > 1;
      const T tracked = corrected ? batch.variance(batch.count - 1) : variance;
      const T momentum = batch.count == 0 ? T(0) : T(args.scalar[CKPY_MOMENTUM]);
      const T next_mean = (1 - momentum) * running_mean + momentum * batch.mean;
      const T next_var = (1 - momentum) * running_var + momentum * tracked;
      with_channel<T>(args, at, [&](auto channel) {
        channel.write(CKPY_MEAN, batch.mean);
        channel.write(CKPY_INV_STD, inv_std);
        channel.write(CKPY_NEXT_RUNNING_MEAN, next_mean);
        channel.write(CKPY_NEXT_RUNNING_VAR, next_var);
      });
    }
    return {batch.mean, scale * inv_std, bias};
  }
};

// Synchronized forward: one channel's statistics over all ranks. Channel 0 writes TOTAL_COUNT.
template <class T>
CKPY_INLINE MomentState<T> merge_ranks(const Args& args, const Offsets& at, int64_t channel) {
  MomentState<T> all = Moments<T>::empty();
  const T* row = args.pointer<T>(CKPY_PARTIALS);
  const int64_t column = at.of[CKPY_PARTIALS] / int64_t(sizeof(T));
  CKPY_NO_UNROLL
  for (int64_t rank = 0; rank < args.ranks; ++rank, row += 2 * args.channels + 1) {
    const T count = row[2 * args.channels];
    if (count == 0) continue;
    all = Moments<T>::merge(all, {count, row[column], row[args.channels + column] * count});
  }
  if (channel == 0) args.write(CKPY_TOTAL_COUNT, at, all.count);
  return all;
}

// `gradient` is dy after the activation's derivative.
template <class T>
struct GradientSums {
  T gradient, gradient_times_centered;

  CKPY_INLINE GradientSums operator+(GradientSums other) const {
    return {gradient + other.gradient, gradient_times_centered + other.gradient_times_centered};
  }
};

// dx = gain * (gradient - (offset + slope * (x - mean))). Under CKPY_USE_GLOBAL_STATS the inner
// term is left out and not multiplied by 0, since x may be infinite.
template <class T>
struct InputGradient {
  Normalization<T> normalize;
  T offset, slope;

  CKPY_INLINE T operator()(T x, T gradient, bool frozen) const {
    return normalize.gain * (gradient - (frozen ? T(0) : fma(x - normalize.mean, slope, offset)));
  }
};

template <class T>
CKPY_INLINE InputGradient<T> finish_backward(const Args& args, const Offsets& at,
                                             const GivenStatistics<T>& given, GradientSums<T> sums,
                                             bool writes) {
  T dbias = sums.gradient, count = T(args.count);
  T dscale = args.count == 0 ? T(0) : sums.gradient_times_centered * given.inv_std;
  if (args.has(CKPY_TOTAL_COUNT)) {
    dbias = args.read<T>(CKPY_TOTAL_DBIAS, at);
    dscale = args.read<T>(CKPY_TOTAL_DSCALE, at);
    count = args.read<T>(CKPY_TOTAL_COUNT, at);
  }
  if (writes) {
    with_channel<T>(args, at, [&](auto channel) {
      channel.write(CKPY_DSCALE, dscale);
      channel.write(CKPY_DBIAS, dbias);
    });
  }
  return {given.normalize, dbias / count, dscale * given.inv_std / count};
}

// The factor of the L1 norm's gradient.
template <class T>
CKPY_INLINE T read_dout(const Args& args) {
  if (!args.has(CKPY_DY)) return T(args.scalar[CKPY_DOUT]);
  return T(load_real<double>(args.data[CKPY_DY], args.dtype[CKPY_DY]));
}

}  // namespace ckpy
