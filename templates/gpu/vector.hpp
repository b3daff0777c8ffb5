// Packed elements, and where they are.
#pragma once

#include "gpu/platform.hpp"

namespace ckpy {

enum class Cache { kKeep, kLastUse };

CKPY_DEVICE uint32_t pack_pair(f16, float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return round_to_f16(low).bits | uint32_t(round_to_f16(high).bits) << 16;
#endif
}

CKPY_DEVICE uint32_t pack_pair(bf16, float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return round_to_bf16(low).bits | uint32_t(round_to_bf16(high).bits) << 16;
#endif
}

// `kSize` elements, kept as words so that they move up to 16 bytes at a time.
template <class T, int kSize>
struct Vector {
  static constexpr int kWords = (sizeof(T) * kSize + 3) / 4;
  static constexpr int kPieceWords = kWords < 4 ? kWords : 4, kPieces = kWords / kPieceWords;
  static_assert(sizeof(T) * kSize == 4 * kWords, "a vector of several elements fills whole words");
  using Piece = Words<kPieceWords>;
  Piece pieces[kPieces];

  CKPY_DEVICE static Vector load(const char* address, Cache cache) {
    const Piece* from = reinterpret_cast<const Piece*>(in_global_memory(address));
    Vector vector;
    CKPY_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      vector.pieces[piece] = cache == Cache::kLastUse ? load_last(from + piece) : from[piece];
    }
    return vector;
  }

  // Starts a copy into this vector, which is in shared memory.
  CKPY_DEVICE void fetch(const char* address, CopyPolicy policy) {
    CKPY_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      copy_async(pieces + piece, reinterpret_cast<const Piece*>(address) + piece, policy);
    }
  }

  template <class Wide>
  CKPY_DEVICE static void store(char* address, const Wide (&values)[kSize], Cache cache) {
    Piece* to = reinterpret_cast<Piece*>(in_global_memory(address));
    CKPY_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      Piece packed;
      CKPY_UNROLL
      for (int index = 0; index < kPieceWords; ++index) {
        const int word = piece * kPieceWords + index;
        if constexpr (sizeof(T) == 2) {
          packed.word[index] = pack_pair(T{}, values[2 * word], values[2 * word + 1]);
        } else if constexpr (sizeof(T) == 4) {
          packed.word[index] = bit_cast<uint32_t>(T(values[word]));
        } else {
          packed.word[index] = uint32_t(bit_cast<uint64_t>(T(values[word / 2])) >> word % 2 * 32);
        }
      }
      if (cache == Cache::kLastUse) {
        store_streaming(to + piece, packed);
      } else {
        to[piece] = packed;
      }
    }
  }

  CKPY_DEVICE uint32_t word(int index) const {
#if defined(__HIP__)
    return opaque(pieces[index / kPieceWords].word[index % kPieceWords]);
#else
    return pieces[index / kPieceWords].word[index % kPieceWords];
#endif
  }

  // The element, widened.
  CKPY_DEVICE auto operator[](int index) const {
    if constexpr (sizeof(T) == 1) {
      return T(word(index / 4) >> index % 4 * 8);
    } else if constexpr (kSame<T, bf16>) {
      return bit_cast<float>(index % 2 ? word(index / 2) & 0xffff0000u : word(index / 2) << 16);
    } else if constexpr (sizeof(T) == 2) {
      return widen(T{uint16_t(word(index / 2) >> index % 2 * 16)});
    } else if constexpr (sizeof(T) == 4) {
      return bit_cast<T>(word(index));
    } else {
      return bit_cast<T>(word(2 * index) | uint64_t(word(2 * index + 1)) << 32);
    }
  }
};

template <class T>
struct Vector<T, 1> {
#if defined(__HIP__)
  // Smaller elements would be packed into words as they arrive, with a wait after each load.
  struct InRegister {
    uint32_t words[(sizeof(T) + 3) / 4];

    InRegister() = default;
    CKPY_DEVICE InRegister(T value) : words{} { __builtin_memcpy(words, &value, sizeof(T)); }
    CKPY_DEVICE operator T() const {
      const InRegister hidden = opaque(*this);
      T value;
      __builtin_memcpy(&value, hidden.words, sizeof(T));
      return value;
    }
  } element;
#else
  T element;
#endif

  CKPY_DEVICE static Vector load(const char* address, Cache) { return {load_element<T>(address)}; }
  template <class Wide>
  CKPY_DEVICE static void store(char* address, const Wide (&values)[1], Cache) {
    store_element(address, narrow<T>(values[0]));
  }
  CKPY_DEVICE auto operator[](int) const { return widen(T(element)); }
};

// A position in tensors that are laid out alike.
struct DensePlace {
  int64_t element;
  int64_t index = 0;  // for a padded batchnorm, into Args::positions

  template <class T>
  CKPY_DEVICE char* in(const Args& args, int role) const {
    return args.data[role] + element * int64_t(sizeof(T));
  }
  CKPY_DEVICE int64_t mask_bit() const { return element; }
  CKPY_DEVICE int64_t position() const { return index; }
};

// A position in tensors that each have strides of their own.
struct NestedPlace {
  Offsets offsets;

  template <class T>
  CKPY_DEVICE char* in(const Args& args, int role) const {
    return args.data[role] + offsets.of[role];
  }
  CKPY_DEVICE int64_t mask_bit() const { return offsets.of[CKPY_MASK]; }
  CKPY_DEVICE int64_t position() const { return offsets.of[CKPY_VALID]; }
};

// Every lane of a wave gives the bit of one element, in order from a multiple of 8.
CKPY_DEVICE void store_mask_bits(const Args& args, int64_t element, bool valid, uint32_t bits) {
  if (!args.has(CKPY_MASK)) return;
  CKPY_UNROLL
  for (int distance = 1; distance < 8; distance *= 2)
    bits |= shuffle_down(bits, distance) << distance;
  if (valid && element % 8 == 0) args.pointer<uint8_t>(CKPY_MASK)[element / 8] = uint8_t(bits);
}

// Word by word: a choice between whole structs would go through their addresses.
template <class T>
CKPY_DEVICE T either(bool first, const T& a, const T& b) {
#if defined(__HIP__)
  if constexpr (kSame<T, double>) return first ? +a : +b;  // its words would go through scratch
#endif
  struct Parts {
    uint32_t word[sizeof(T) / 4];
  };
  const Parts from_a = bit_cast<Parts>(a);
  Parts chosen = bit_cast<Parts>(b);
  CKPY_UNROLL
  for (unsigned index = 0; index < sizeof(T) / 4; ++index) {
    if (first) chosen.word[index] = from_a.word[index];
  }
  return bit_cast<T>(chosen);
}

// Sets each of `values` to `function(value, other)`.
template <class T, int kSize, class Function>
CKPY_DEVICE void transform_unrolled(T (&values)[kSize], T (&others)[kSize], Function function) {
  CKPY_UNROLL
  for (int index = 0; index < kSize; ++index)
    values[index] = function(values[index], others[index]);
}

// The same with one copy of the function's code. The
// arrays rotate, since an index that is not constant would move them out of registers.
template <class T, int kSize, class Function>
CKPY_DEVICE void transform_rolled(T (&values)[kSize], T (&others)[kSize], Function function) {
  CKPY_NO_UNROLL
  for (int turn = 0; turn < kSize; ++turn) {
    const T result = function(values[0], others[0]);
    CKPY_UNROLL
    for (int index = 0; index + 1 < kSize; ++index) {
      const T value = values[index + 1], other = others[index + 1];
      others[index] = other, values[index] = value;
    }
    values[kSize - 1] = result;
  }
}

}  // namespace ckpy
