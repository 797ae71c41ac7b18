// `Arithmetic` and `OPERAND_WEIGHT` of the plugin ABI, for one element. All work-items of a launch
// take the same branches, but for those on values.

#define INLINE inline __attribute__((always_inline))

enum { kMaxOperands = 8 };
enum { kSum, kProduct, kMax, kMin };
enum { kWide = 1, kScaled = 2, kWeight = 256 };

// As in src/kernels.rs.
struct Operand {
  ulong address;
  uint flags;
  // Of one element.
  uint bytes;
};

struct Arguments {
  ulong count;
  ulong scale;
  ulong scale_address;
  uint operation;
  uint divisor;
  uint source_count;
  uint destination_count;
  // The data type. Only a narrow float has the last two.
  uint bytes;
  uint is_signed;
  uint fraction_bits;
  uint largest;
  Operand sources[kMaxOperands];
  Operand destinations[kMaxOperands];
};

// A GPU drops the low bits of a misaligned address, so such an element goes byte by byte.
template <class Bits>
INLINE Bits load(ulong address, uint bytes, ulong index) {
  if (address & (bytes - 1)) {
    Bits bits = 0;
    for (uint i = 0; i < bytes; i++)
      bits |= Bits(((global uchar*)address)[index * bytes + i]) << 8 * i;
    return bits;
  }
  if (bytes == 1) return ((global uchar*)address)[index];
  if (bytes == 2) return ((global ushort*)address)[index];
  if (bytes == 4 || sizeof(Bits) == 4) return ((global uint*)address)[index];
  return ((global ulong*)address)[index];
}

template <class Bits>
INLINE void store(ulong address, uint bytes, ulong index, Bits bits) {
  if (address & (bytes - 1)) {
    for (uint i = 0; i < bytes; i++) ((global uchar*)address)[index * bytes + i] = bits >> 8 * i;
  } else if (bytes == 1) {
    ((global uchar*)address)[index] = bits;
  } else if (bytes == 2) {
    ((global ushort*)address)[index] = bits;
  } else if (bytes == 4 || sizeof(Bits) == 4) {
    ((global uint*)address)[index] = bits;
  } else {
    ((global ulong*)address)[index] = bits;
  }
}

// Neighbours in pairs, level by level.
template <class Format, class Value>
INLINE Value tree(Format format, uint operation, private Value* values, uint count) {
  for (uint gap = 1; gap < count; gap *= 2) {
    for (uint i = 0; i + gap < count; i += 2 * gap) {
      values[i] = format.combine(operation, values[i], values[i + gap]);
    }
  }
  return values[0];
}

// A format decodes and encodes elements of a given size, and combines and divides values.
template <class Format>
INLINE void reduce(const private Arguments& it, Format format) {
  using Bits = typename Format::Bits;
  using Value = typename Format::Value;
  const ulong index = get_global_id(0);
  if (index >= it.count) return;

  const Value scale = it.scale_address
                          ? format.decode(load<Bits>(it.scale_address, it.bytes, 0), it.bytes)
                          : format.decode(Bits(it.scale), sizeof(Bits));
  Value values[kMaxOperands];
  for (uint i = 0; i < it.source_count; i++) {
    const private Operand& source = it.sources[i];
    const Value value =
        format.decode(load<Bits>(source.address, source.bytes, index), source.bytes);
    values[i] = source.flags & kScaled ? format.combine(kProduct, value, scale) : value;
  }
  const Value result = format.finish(it, values);
  for (uint i = 0; i < it.destination_count; i++) {
    const private Operand& to = it.destinations[i];
    store<Bits>(to.address, to.bytes, index, format.encode(result, to.bytes));
  }
}

// The exponent of the least power of two that is not below `number`.
INLINE int order_of(uint number) { return number <= 1 ? 0 : 32 - clz(number - 1); }

INLINE float two_to(int exponent) { return as_float((127 + exponent) << 23); }

// A number over the least power of two that is not below it.
INLINE float share_of(uint number) { return float(number) * two_to(-order_of(number)); }

template <class Format, class Value>
INLINE Value combine_floats(uint operation, Value a, Value b) {
  if (operation == kSum) return a + b;
  if (operation == kProduct) return a * b;
  const bool is_less = a < b || (a == b && Format::bits(a) > Format::bits(b));
  return b != b || (a == a && is_less == (operation == kMin)) ? a : b;
}

// Steps 2 and 3 for floats, with or without weights.
template <class Format, class Value>
INLINE Value finish_floats(const private Arguments& it, Format format, private Value* values) {
  if (it.sources[it.source_count - 1].flags < kWeight) {
    const Value result = tree(format, it.operation, values, it.source_count);
    return it.divisor ? format.divide(result, it.divisor) : result;
  }

  const Value first = values[0];
  Value small[kMaxOperands];
  uint total = 0;
  bool all_equal = true;
  for (uint i = 0; i < it.source_count; i++) {
    const uint weight = it.sources[i].flags / kWeight;
    const Value copies = weight & (weight - 1) ? format.round(first * share_of(weight)) : first;
    all_equal &= Format::bits(values[i]) == Format::bits(copies);
    total += weight;
    // Adding -0 changes nothing.
    small[i] = weight ? values[i] * two_to(order_of(weight) - 32) : -0.0f;
    values[i] = weight ? values[i] * two_to(order_of(weight)) : -0.0f;
  }
  if (all_equal) return total == it.divisor ? first : first * share_of(total);
  const Value sum = tree(format, kSum, values, it.source_count);
  const bool is_finite = sum - sum == 0;
  const Value term = is_finite ? sum : tree(format, kSum, small, it.source_count);
  return format.divide(term, it.divisor) * (is_finite ? 1.0f : 0x1p32f);
}
