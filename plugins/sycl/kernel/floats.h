// Floats of 32 bits or fewer. Narrow ones are converted with integers, so a device needs no f16.

// `bits` shifted right, rounded to nearest even.
INLINE uint round_right(uint bits, uint dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

// The device's own division may be off by 2.5 units in the last place.
INLINE float divide_exactly(float value, uint divisor) {
  if (!(divisor & (divisor - 1))) return value * two_to(-order_of(divisor));
  const uint size = as_uint(value) & INT_MAX, by = as_uint(float(divisor));
  if (size == 0 || size >= 0x7f800000) return value;
  const int shift = size < 0x800000 ? clz(size) - 8 : 0;
  const ulong dividend = ulong((size << shift & 0x7fffff) | 0x800000) << 26;
  const uint significand = (by & 0x7fffff) | 0x800000;
  const uint quotient = dividend / significand, is_short = quotient < 1u << 26;
  // 27 bits, the last of which says whether any more follow.
  const uint digits = quotient << is_short | (ulong(quotient) * significand != dividend);
  const int exponent = max(int(size >> 23), 1) - shift - int(by >> 23) + 127 - int(is_short);
  const uint rounded = round_right(digits, clamp(4 - exponent, 3, 28));
  return as_float((((max(exponent, 1) - 1) << 23) + rounded) | (as_uint(value) ^ size));
}

struct Floats {
  using Bits = uint;
  using Value = float;
  uint narrow_bytes, fraction_bits, largest;
  // Whether a partial result is rounded to the narrow type.
  bool rounds;

  INLINE static uint bits(float value) { return as_uint(value); }
  INLINE uint sign() const { return 1u << (8 * narrow_bytes - 1); }
  INLINE uint dropped() const { return 23 - fraction_bits; }
  // How much larger the exponent's bias is in an f32.
  INLINE uint rebias() const { return 128 - (sign() >> (fraction_bits + 1)); }

  INLINE float decode(uint code, uint bytes) const {
    if (bytes == 4) return as_float(code);
    const uint size = code & (sign() - 1);
    // E4M3 has no infinity: what follows its largest value is its only NaN.
    const uint special = size << dropped() | 0x7f800000;
    const float finite = as_float(size << dropped()) * two_to(rebias());
    return as_float((size > largest ? special : bits(finite)) | (code ^ size) << (32 - 8 * bytes));
  }

  INLINE uint encode(float value, uint bytes) const {
    if (bytes == 4) return value != value ? INT_MAX : bits(value);
    const uint size = bits(value) & INT_MAX;
    const uint normal = round_right(size, dropped()) - (rebias() << fraction_bits);
    // Adding a number whose last place is the least subnormal makes the adder do the rounding.
    const uint anchor = (rebias() + 1 + dropped()) << 23;
    const uint subnormal = bits(as_float(size) + as_float(anchor)) - anchor;
    // 8-bit floats stop at their largest value, and the others go on to infinity.
    const uint code = min(size < (rebias() + 1) << 23 ? subnormal : normal, largest + bytes - 1);
    return value != value ? sign() - 1 : code | (bits(value) ^ size) >> (32 - 8 * bytes);
  }

  INLINE float round(float value) const {
    return rounds ? decode(encode(value, narrow_bytes), narrow_bytes) : value;
  }

  INLINE float divide(float value, uint divisor) const { return divide_exactly(value, divisor); }

  INLINE float combine(uint operation, float a, float b) const {
    return combine_floats<Floats>(operation, a, b);
  }

  INLINE float finish(const private Arguments& it, private float* values) const {
    return finish_floats(it, *this, values);
  }
};
