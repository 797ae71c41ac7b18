// A weighted reduction of one vector of each source, as the ABI's `OPERAND_WEIGHT` defines it.

struct Row {
  const Vector* cells;
  u32 count;
  const u32* flags;
  u32 divisor;
  // The 8-bit float that the cells were expanded from, if partial results round to it. Else kF32.
  u32 rounded_type;

  DEVICE u32 weight(u32 source) const { return flags[source] / kOperandWeight; }
};

// The exponent of the least power of two that is not below `number`.
DEVICE i32 order_of(u32 number) { return number <= 1 ? 0 : 32 - __builtin_clz(number - 1); }

DEVICE float two_to(i32 exponent) { return bits_as<float>((127 + exponent) << 23); }

// A number over the least power of two that is not below it.
DEVICE float share_of(u32 number) { return float(number) * two_to(-order_of(number)); }

template <class Format>
DEVICE Values<Format> times(const Vector vector, typename Format::Value factor) {
  Values<Format> values;
  values.read(Format(), vector, false, 0);
#pragma unroll
  for (auto& value : values.at) value *= factor;
  return values;
}

// The sum that a source stands for, times `scale`.
template <class Format>
DEVICE Values<Format> term(const Row& row, u32 source, float scale) {
  return times<Format>(row.cells[source], two_to(order_of(row.weight(source))) * scale);
}

// The fixed tree over the terms.
template <class Format>
DEVICE Values<Format> weighted_sum(const Row& row, float scale) {
  // Adding -0 changes nothing.
  Values<Format> sum, half;
#pragma unroll
  for (u32 i = 0; i < Format::kCount; i++) sum.at[i] = half.at[i] = -0.0f;
#pragma unroll 1
  for (u32 source = row.weight(0) == 0; source < row.count; source += 2) {
    Values<Format> pair = term<Format>(row, source, scale);
    if (source + 1 < row.count) pair.merge(Format(), term<Format>(row, source + 1, scale), kSum);
    if (source < 4) sum.merge(Format(), pair, kSum);
    else half.merge(Format(), pair, kSum);
  }
  if (row.count > 4) sum.merge(Format(), half, kSum);
  return sum;
}

// The sum over the divisor. A second attempt finds the values whose sum was not finite.
template <class Format>
DEVICE Values<Format> quotient(const Row& row) {
  Values<Format> out = {};
  // Zero if every value is finite, and else a NaN. Not a mask of the values that are not: ptxas
  // 13.0 takes a mask of two comparisons for zero when both hold.
  typename Format::Value residue = 1;
#pragma unroll 1
  for (u32 attempt = 0; attempt < 2 && residue != 0; attempt++) {
    Values<Format> found = weighted_sum<Format>(row, attempt == 0 ? 1 : 1.0f / kAverageHeadroom);
    if ((row.divisor & (row.divisor - 1)) == 0) {
#pragma unroll
      for (auto& value : found.at) value *= two_to(-order_of(row.divisor));
    } else {
#pragma unroll
      for (auto& value : found.at) value = Format::divide(value, row.divisor);
    }
    residue = 0;
#pragma unroll
    for (u32 i = 0; i < Format::kCount; i++) {
      if (attempt == 0) out.at[i] = found.at[i];
      else if (out.at[i] - out.at[i] != 0) out.at[i] = found.at[i] * float(kAverageHeadroom);
      residue += found.at[i] - found.at[i];
    }
  }
  return out;
}

template <class Format>
DEVICE Vector average_as(const Row& row) {
  Values<Format> values = quotient<Format>(row);
  const Vector first = row.cells[0];
  Vector differs = {};
  u32 total = row.weight(0);
#pragma unroll 1
  for (u32 source = 1; source < row.count; source++) {
    const u32 weight = row.weight(source);
    Vector expected = first;
    if ((weight & (weight - 1)) != 0) {
      times<Format>(first, share_of(weight)).write(Format(), expected, 0);
      if (Format::kCount == 4 && row.rounded_type != kF32) {
        const u32* word = expected.word;
        const u32 elements = u32(contract(word[0], word[1], word[2], word[3], row.rounded_type));
        expected = expand(elements, 0, row.rounded_type);
      }
    }
#pragma unroll
    for (u32 i = 0; i < 4; i++) differs.word[i] |= expected.word[i] ^ row.cells[source].word[i];
    total += weight;
  }
  const Values<Format> equal = times<Format>(first, total == row.divisor ? 1 : share_of(total));
#pragma unroll
  for (u32 i = 0; i < Format::kCount; i++) {
    if (Format::get_bits(differs, i) == 0) values.at[i] = equal.at[i];
  }
  Vector out = {};
  values.write(Format(), out, 0);
  return out;
}

// Takes the fields of a recipe one by one, since a structure would be passed through memory.
OUTLINED Vector average(const Vector* cells, const u32* flags, u32 sources, u32 divisor, u32 method,
                        u32 data_type, u32 wide) {
  const bool rounds = data_type >= kF8E4M3 && wide == 0;
  const Row row = {cells, sources, flags, divisor, rounds ? data_type : u32(kF32)};
  if (method == kFloat32) return average_as<Floats<float, u32>>(row);
  if (method == kFloat64) return average_as<Floats<double, u64>>(row);
  if (method == kHalves) return average_as<Halves<false>>(row);
  return average_as<Halves<true>>(row);
}
