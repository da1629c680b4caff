// An SDE's normal numbers, as core/noise.py defines them.
#pragma once

#include "elementary.h"

// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), from a counter to four random words. In a
// lane of 64 bits a word is the low half, and the high half may hold anything.
class Philox {
 public:
  HALTODE_INLINE explicit Philox(uint64_t key) {
    HALTODE_UNROLL
    for (uint64_t round = 0; round < kRounds; ++round) {
      keys_[round][0] = Unsigned(key + round * 0x9E3779B9) + Bits{};
      keys_[round][1] = Unsigned((key >> 32) + round * 0xBB67AE85) + Bits{};
    }
  }

  // A round waits for the last one's products, so several counters go through it together.
  template <int kCount>
  HALTODE_INLINE void scramble(Bits (&counters)[kCount][4]) const {
#pragma GCC unroll 10
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 2
      for (Bits(&x)[4] : counters) {
        const WideProduct first = wide_product(x[0], 0xD2511F53);
        const WideProduct second = wide_product(x[2], 0xCD9E8D57);
        x[0] = second.high ^ (x[1] ^ keys_[round][0]);
        x[1] = second.low;
        x[2] = first.high ^ (x[3] ^ keys_[round][1]);
        x[3] = first.low;
      }
    }
  }

 private:
  static constexpr int kRounds = 10;
  Bits keys_[kRounds][2];
};

// From the first 24 bits of a word, which any type of number holds exactly.
HALTODE_INLINE Vec uniform(Bits word) { return as_number(word >> 8 & 0xFFFFFF) * Real(0x1p-24); }

// cos 2 pi x, for a small x. It is the sine of an angle within a quarter turn of zero.
HALTODE_INLINE Vec cosine_of_turns(Vec x) {
  const Vec from_whole = magnitude(x - ((x + kRounder) - kRounder));
  const Vec angle = (Real(0.25) - from_whole) * Real(6.283185307179586);
  return taylor<1, 2, kDouble ? 21 : 11>(-angle * angle) * angle;
}

// The noise of a tile's rows.
class Noise {
 public:
  void begin_row(int lane, int64_t row) {
    steps_[lane] = 0;
    row_low_[lane] = row;
    row_high_[lane] = row >> 32;
  }

  // Writes so many normal numbers for the next step of these lanes, by Box and Muller's transform.
  HALTODE_NOINLINE void draw(Entries normals, int count, uint64_t seed, Lanes lanes) {
    const Philox philox(seed);
    for_entries((count + 3) / 4, [&](int block) {
      Bits words[kMostVectors][4];
      constexpr int kTogether = std::min(kMostVectors, 2);
      for (int v = 0; v < normals.vectors(); v += kTogether) {
        Bits x[kTogether][4];
        for (int i = 0; i < kTogether; ++i) {
          const int lane = (v + i) * kWidth;
          x[i][0] = Unsigned(block) + Bits{};
          x[i][1] = steps_.from(lane);
          x[i][2] = row_low_.from(lane);
          x[i][3] = row_high_.from(lane);
        }
        philox.scramble(x);
        std::memcpy(words[v], x, sizeof x);
      }
      HALTODE_UNROLL
      for (int k = 0, first = 4 * block; k < 4 && first < count; k += 2, first += 2) {
        Vec radii[kMostVectors];
        for (int v = 0; v < normals.vectors(); ++v) {
          const Vec log = logarithm_of_normal(uniform(words[v][k]) + Real(0x1p-24), Vec{});
          radii[v] = square_root(Real(-2) * log);
        }
        HALTODE_UNROLL
        for (int i = 0; i < 2 && first + i < count; ++i) {
          for (int v = 0; v < normals.vectors(); ++v) {
            normals[first + i][v] =
                radii[v] * cosine_of_turns(uniform(words[v][k + 1]) - Real(0.25) * i);
          }
        }
      }
    });
    for (int v = 0; v < normals.vectors(); ++v) {
      steps_.from(v * kWidth) += mask_of(lanes, v) ? Bits{} + 1 : Bits{};
    }
  }

 private:
  ForEachLane<Unsigned, Bits> steps_, row_low_, row_high_;
};
