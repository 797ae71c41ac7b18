// The arithmetic of the plugin ABI, on 16 bytes at a time.

template <class To, class From>
DEVICE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

// The bf16 is the upper half of the result.
DEVICE u32 round_to_brain_half(float value) {
  const u32 bits = bits_as<u32>(value);
  return value != value ? 0x7fffffff : bits + 0x7fff + (bits >> 16 & 1);
}

DEVICE float from_e4m3(u32 code) {
  if ((code & 0x7f) == 0x7f) return bits_as<float>(0x7fffffffu);
  // As a binary16 with a leading zero in its exponent, the value is 2^8 too small.
  return from_half((code & 0x80) << 8 | (code & 0x7f) << 7) * 256.0f;
}

// Only a platform that defines HAS_FNUZ is given that format.
DEVICE bool is_fnuz([[maybe_unused]] u32 data_type) {
#ifdef HAS_FNUZ
  return data_type >= kF8E4M3 + kFnuz;
#else
  return false;
#endif
}

DEVICE float from_fnuz(u32 code, bool e4m3) {
  if ((code & 0xff) == 0x80) return bits_as<float>(0x7fffffffu);
  // As a binary32 with leading zeros in its exponent, it is too small by the two biases' difference.
  const float small = bits_as<float>((code & 0x80) << 24 | (code & 0x7f) << (e4m3 ? 20 : 21));
  return small * (e4m3 ? 0x1p119f : 0x1p111f);
}

template <bool kIsFnuz>
DEVICE u32 to_float8(float value, bool e4m3) {
  const u32 mantissa = e4m3 ? 3 : 2;
  const u32 rebias = (e4m3 ? 127 - 7 : 127 - 15) - kIsFnuz;
  const u32 largest = bits_as<u32>(e4m3 ? (kIsFnuz ? 240.0f : 448.0f) : 57344.0f);
  const u32 dropped = 23 - mantissa;
  const u32 bits = bits_as<u32>(value);
  const u32 size = (bits & 0x7fffffff) < largest ? bits & 0x7fffffff : largest;
  const u32 rounded = size + (1u << (dropped - 1)) - 1 + (size >> dropped & 1);
  const u32 normal = (rounded >> dropped) - (rebias << mantissa);
  // Adding a number whose last place is the least subnormal makes the adder do the rounding.
  const u32 anchor = (rebias + 1 + dropped) << 23;
  const u32 subnormal = bits_as<u32>(bits_as<float>(size) + bits_as<float>(anchor)) - anchor;
  const u32 code = size < (rebias + 1) << 23 ? subnormal : normal;
  if (kIsFnuz && (value != value || code == 0)) return value != value ? 0x80 : 0;
  return value != value ? 0x7f : code | (bits >> 24 & 0x80);
}

// Gives each of four small elements a word. An 8-bit integer takes the top byte, where it wraps and
// compares as a 32-bit one does.
OUTLINED Vector expand(u32 low, u32 high, u32 data_type) {
  Vector out;
  if (data_type <= kU8) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) out.word[i] = low >> 8 * i << 24;
  } else if (is_fnuz(data_type)) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      out.word[i] = bits_as<u32>(from_fnuz(low >> 8 * i, data_type == kF8E4M3 + kFnuz));
    }
  } else if (data_type == kF8E4M3) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) out.word[i] = bits_as<u32>(from_e4m3(low >> 8 * i));
  } else if (data_type == kF8E5M2) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) out.word[i] = bits_as<u32>(from_half((low >> 8 * i & 0xff) << 8));
  } else {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const u32 half = (i < 2 ? low : high) >> 16 * (i % 2) & 0xffff;
      out.word[i] = data_type == kBf16 ? half << 16 : bits_as<u32>(from_half(half));
    }
  }
  return out;
}

// Undoes `expand`, rounding.
OUTLINED u64 contract(u32 a, u32 b, u32 c, u32 d, u32 data_type) {
  const u32 words[4] = {a, b, c, d};
  u64 out = 0;
  if (data_type <= kU8) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) out |= words[i] >> 24 << 8 * i;
  } else if (is_fnuz(data_type)) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      out |= to_float8<true>(bits_as<float>(words[i]), data_type == kF8E4M3 + kFnuz) << 8 * i;
    }
  } else if (data_type >= kF8E4M3) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      out |= to_float8<false>(bits_as<float>(words[i]), data_type == kF8E4M3) << 8 * i;
    }
  } else {
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      const float value = bits_as<float>(words[i]);
      out |= u64(data_type == kF16 ? to_half(value) : round_to_brain_half(value) >> 16) << 16 * i;
    }
  }
  return out;
}

OUTLINED u64 divide_integer(u64 value, u32 divisor, bool is_signed) {
  const bool negative = is_signed && i64(value) < 0;
  const u64 quotient = (negative ? 0 - value : value) / divisor;
  return negative ? 0 - quotient : quotient;
}

// A format says how many values a vector holds, how to get and put them, and how they combine.
template <class Bits>
struct Words {
  static constexpr u32 kCount = sizeof(Vector) / sizeof(Bits);

  DEVICE static Bits get_bits(const Vector& vector, u32 i) {
    if constexpr (kCount == 4) return vector.word[i];
    else return u64(vector.word[2 * i + 1]) << 32 | vector.word[2 * i];
  }

  DEVICE static void put_bits(Vector& vector, u32 i, Bits bits) {
    if constexpr (kCount == 4) {
      vector.word[i] = bits;
    } else {
      vector.word[2 * i] = u32(bits);
      vector.word[2 * i + 1] = u32(bits >> 32);
    }
  }
};

template <class Bits>
struct Integers : Words<Bits> {
  using Value = Bits;
  bool is_signed;
  // The unused bits below an expanded 8-bit integer.
  u32 padding;

  DEVICE explicit Integers(u32 data_type)
      : is_signed(data_type % 2 == 0), padding(sizeof(Bits) == 4 && data_type <= kU8 ? 24 : 0) {}
  DEVICE static Value from_scale(u64 bits) { return Bits(bits); }
  DEVICE static Value get(const Vector& vector, u32 i) { return Words<Bits>::get_bits(vector, i); }
  DEVICE static void put(Vector& vector, u32 i, Value a) { Words<Bits>::put_bits(vector, i, a); }
  DEVICE Value multiply(Value a, Value b) const { return (a >> padding) * b; }

  DEVICE Value extreme(Value a, Value b, bool max) const {
    const Bits sign = Bits(is_signed) << (8 * sizeof(Bits) - 1);
    return ((a ^ sign) > (b ^ sign)) == max ? a : b;
  }

  DEVICE Value divide(Value a, u32 divisor) const {
    const u64 whole = sizeof(Bits) == 4 && is_signed ? u64(i32(a) >> padding) : a >> padding;
    return Bits(divide_integer(whole, divisor, is_signed)) << padding;
  }
};

template <class Float, class Bits>
struct Floats : Words<Bits> {
  using Value = Float;

  DEVICE static Value from_scale(u64 bits) { return bits_as<Float>(Bits(bits)); }
  DEVICE static Value multiply(Value a, Value b) { return a * b; }
  DEVICE static Value divide(Value a, u32 divisor) { return a / Float(divisor); }

  DEVICE static Value extreme(Value a, Value b, bool max) {
    return max ? larger(a, b) : smaller(a, b);
  }

  DEVICE static Value get(const Vector& vector, u32 i) {
    return bits_as<Float>(Words<Bits>::get_bits(vector, i));
  }

  DEVICE static void put(Vector& vector, u32 i, Value a) {
    Words<Bits>::put_bits(vector, i, a != a ? ~Bits(0) >> 1 : bits_as<Bits>(a));
  }
};

template <bool kBrain>
struct Halves : Floats<float, u32> {
  static constexpr u32 kCount = 8;

  DEVICE static u32 get_bits(const Vector& vector, u32 i) {
    return vector.word[i / 2] >> 16 * (i % 2) & 0xffff;
  }

  DEVICE static Value get(const Vector& vector, u32 i) {
    const u32 half = get_bits(vector, i);
    return kBrain ? bits_as<float>(half << 16) : from_half(half);
  }

  // The lower half of a word must be put first.
  DEVICE static void put(Vector& vector, u32 i, Value a) {
    u32& word = vector.word[i / 2];
    if (kBrain)
      word = i % 2 == 0 ? round_to_brain_half(a) : upper_halves(word, round_to_brain_half(a));
    else word = i % 2 == 0 ? to_half(a) : word | to_half(a) << 16;
  }
};

// The values of one vector, as accumulators.
template <class Format>
struct Values {
  typename Format::Value at[Format::kCount];

  DEVICE void read(const Format& format, const Vector& vector, bool scaled, u64 scale) {
#pragma unroll
    for (u32 i = 0; i < Format::kCount; i++) at[i] = format.get(vector, i);
    if (!scaled) return;
#pragma unroll
    for (auto& value : at) value = format.multiply(value, format.from_scale(scale));
  }

  DEVICE void merge(const Format& format, const Values& other, u32 operation) {
    if (operation == kSum) {
#pragma unroll
      for (u32 i = 0; i < Format::kCount; i++) at[i] += other.at[i];
    } else if (operation == kProduct) {
#pragma unroll
      for (u32 i = 0; i < Format::kCount; i++) at[i] = format.multiply(at[i], other.at[i]);
    } else {
#pragma unroll
      for (u32 i = 0; i < Format::kCount; i++) {
        at[i] = format.extreme(at[i], other.at[i], operation == kMax);
      }
    }
  }

  DEVICE void write(const Format& format, Vector& vector, u32 divisor) {
    if (divisor != 0) {
#pragma unroll
      for (auto& value : at) value = format.divide(value, divisor);
    }
#pragma unroll
    for (u32 i = 0; i < Format::kCount; i++) format.put(vector, i, at[i]);
  }
};
