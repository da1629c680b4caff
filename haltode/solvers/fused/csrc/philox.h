// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), from a counter to four random words.
//
// Each word is the low half of a lane of 64 bits, where it can be multiplied without a shuffle. The
// high half may hold anything.
#pragma once

#include "lanes.h"

constexpr double kTwoToThe52 = 0x1p52;  // Added to this, a whole number is the low bits of the sum.

HALTODE_INLINE Words words_of(Times whole) {
  return __builtin_bit_cast(Words, whole + kTwoToThe52);
}

class Philox {
 public:
  HALTODE_INLINE explicit Philox(uint64_t key) {
    HALTODE_UNROLL
    for (uint64_t round = 0; round < kRounds; ++round) {
      keys_[round][0] = key + round * 0x9E3779B9 + Words{};
      keys_[round][1] = (key >> 32) + round * 0xBB67AE85 + Words{};
    }
  }

  // A round waits for the last one's products, so several counters go through it together.
  template <int kCount>
  HALTODE_INLINE void scramble(Words (&counters)[kCount][4]) const {
#pragma GCC unroll 10
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 2
      for (Words(&x)[4] : counters) {
        const Words first = wide_product(x[0], 0xD2511F53), second = wide_product(x[2], 0xCD9E8D57);
        x[0] = second >> 32 ^ (x[1] ^ keys_[round][0]);
        x[1] = second;
        x[2] = first >> 32 ^ (x[3] ^ keys_[round][1]);
        x[3] = first;
      }
    }
  }

 private:
  static constexpr int kRounds = 10;
  Words keys_[kRounds][2];
};

// The first 24 bits of a word, which any type of number holds exactly.
HALTODE_INLINE Times leading_bits(Words word) {
  const Words bits = (word >> 8 & uint64_t{0xFFFFFF}) | words_of(Times{});
  return __builtin_bit_cast(Times, bits) - kTwoToThe52;
}
