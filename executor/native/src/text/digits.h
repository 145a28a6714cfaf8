// Reads a run of decimal digits without a branch on each, as its length is hard to predict.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace slotgraph {

constexpr ptrdiff_t kDigitsLookAhead = 32;

// Parses eight characters at once, in a little-endian word in which a digit's byte is its value.
struct Digits {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  uint64_t word, others;  // `others` marks at least the first byte that is not a digit

  explicit Digits(const char* text) {
    std::memcpy(&word, text, 8);
    word ^= 0x3030303030303030;
    others = (word | (word + 0x0606060606060606)) & 0xf0f0f0f0f0f0f0f0;
  }

  size_t count() const { return __builtin_ctzll(others) / 8; }
  uint64_t all() const { return Join(word); }
  uint64_t leading() const { return Join(word << (56 - 8 * count()) << 8); }

  // Joins neighbouring digits, then pairs, then fours.
  static uint64_t Join(uint64_t x) {
    x = (x * (10 << 8 | 1) >> 8) & 0x00ff00ff00ff00ff;
    x = (x * (100 << 16 | 1) >> 16) & 0x0000ffff0000ffff;
    return x * (uint64_t{10000} << 32 | 1) >> 32;
  }
};

// Reads up to `count` ids of 16 to 20 digits that are each followed by a space, as hashed ids are. Returns how many it
// read, and advances `text`. `last` is the last place with kDigitsLookAhead readable bytes.
[[gnu::always_inline]] inline size_t ReadLongIds(const char*& text, const char* last, size_t count,
                                                 uint8_t* out, uint64_t& bits) {
  size_t taken = 0;
#ifdef __x86_64__  // which always has SSE2
  static constexpr uint64_t kPowers[] = {1, 10, 100, 1000, 10000};
  for (; taken < count && text <= last; ++taken) {
    uint64_t tail;
    std::memcpy(&tail, text + 16, 8);
    // Finding the next id is the critical path, so it tests the one bit that a digit has and a space lacks.
    size_t extra = __builtin_ctzll((~tail & 0x1010101010) | uint64_t{1} << 40) / 8;
    __m128i x = _mm_xor_si128(_mm_loadu_si128(reinterpret_cast<const __m128i*>(text)), _mm_set1_epi8('0'));
    uint32_t low = static_cast<uint32_t>((tail ^ 0x30303030) << 32 >> 8 * extra);
    if (extra > 4 || _mm_movemask_epi8(_mm_adds_epu8(x, _mm_set1_epi8(128 - 10)))) break;
    if (((low | (low + 0x06060606)) & 0xf0f0f0f0) || text[16 + extra] != ' ' || text[17 + extra] <= ' ')
      break;
    x = _mm_srli_epi16(_mm_mullo_epi16(x, _mm_set1_epi16(10 << 8 | 1)), 8);
    x = _mm_madd_epi16(x, _mm_set1_epi32(1 << 16 | 100));
    x = _mm_madd_epi16(_mm_packs_epi32(x, x), _mm_set1_epi32(1 << 16 | 10000));
    uint64_t halves = _mm_cvtsi128_si64(x), id = (halves & 0xffffffff) * 100000000 + (halves >> 32);
    low = ((low * (10 << 8 | 1) >> 8) & 0x00ff00ff) * (100 << 16 | 1) >> 16;
    if (__builtin_mul_overflow(id, kPowers[extra], &id) || __builtin_add_overflow(id, low, &id)) break;
    std::memcpy(out + 8 * taken, &id, 8);
    bits |= id;
    text += 17 + extra;
  }
#endif
  return taken;
}

// Parses a run of digits, and returns its length, or 0 if the value may not fit in 64 bits. kDigitsLookAhead bytes must
// be readable.
[[gnu::always_inline]] inline size_t ReadDigits(const char* text, uint64_t* value) {
  static constexpr uint64_t kPowers[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000};
  Digits first(text);
  if (first.others) {
    *value = first.leading();
    return first.count();
  }
  Digits second(text + 8);
  if (second.others) {
    *value = first.all() * kPowers[second.count()] + second.leading();
    return 8 + second.count();
  }
  Digits third(text + 16);
  uint64_t high = first.all() * 100000000 + second.all();
  if (!third.others || __builtin_mul_overflow(high, kPowers[third.count()], &high) ||
      __builtin_add_overflow(high, third.leading(), value)) {
    return 0;
  }
  return 16 + third.count();
}

}  // namespace slotgraph
