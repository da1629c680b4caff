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

HALTODE_INLINE void philox(Words (&x)[4], uint64_t key) {
  uint32_t low = key, high = key >> 32;
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round) {
    const Words first = wide_product(x[0], 0xD2511F53), second = wide_product(x[2], 0xCD9E8D57);
    x[0] = second >> 32 ^ (x[1] ^ uint64_t{low});
    x[1] = second;
    x[2] = first >> 32 ^ (x[3] ^ uint64_t{high});
    x[3] = first;
    low += 0x9E3779B9;
    high += 0xBB67AE85;
  }
}

// The first 24 bits of a word, which any type of number holds exactly.
HALTODE_INLINE Times leading_bits(Words word) {
  const Words bits = (word >> 8 & uint64_t{0xFFFFFF}) | words_of(Times{});
  return __builtin_bit_cast(Times, bits) - kTwoToThe52;
}
