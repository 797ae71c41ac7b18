// The arithmetic that `AnycclArithmetic` defines, an element at a time, for a little-endian host.
// Every device must give these bits.

#include "reduce.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

typedef struct {
  unsigned bytes;
  bool is_signed;
  // Zero for an integer.
  int fraction_bits;
  // Of a narrow float: the bits of its largest finite value.
  unsigned largest;
} Type;

static const Type types[] = {
    [AnycclDataType_I8] = {1, true, 0, 0},        [AnycclDataType_U8] = {1, false, 0, 0},
    [AnycclDataType_I32] = {4, true, 0, 0},       [AnycclDataType_U32] = {4, false, 0, 0},
    [AnycclDataType_I64] = {8, true, 0, 0},       [AnycclDataType_U64] = {8, false, 0, 0},
    [AnycclDataType_F32] = {4, true, 23, 0},      [AnycclDataType_F64] = {8, true, 52, 0},
    [AnycclDataType_F16] = {2, true, 10, 0x7bff}, [AnycclDataType_Bf16] = {2, true, 7, 0x7f7f},
    [AnycclDataType_F8E4M3] = {1, true, 3, 0x7e}, [AnycclDataType_F8E5M2] = {1, true, 2, 0x7b},
};

// An accumulator. A double has so many more digits than a float that rounding to one and then to
// the other is the same as rounding once.
typedef union {
  uint64_t whole;
  double real;
} Value;

static uint64_t sign_bit(const Type *type) { return UINT64_C(1) << (8 * type->bytes - 1); }

// The power of two that the lowest bit of a narrow float's subnormals is worth.
static int least_exponent(const Type *type) {
  return 2 - (1 << (8 * type->bytes - 2 - type->fraction_bits)) - type->fraction_bits;
}

static double widen(const Type *type, uint64_t bits) {
  const unsigned magnitude = bits & (sign_bit(type) - 1), one = 1u << type->fraction_bits;
  const int field = magnitude / one;
  // E4M3 has no infinity: what follows its largest value is its only NaN.
  const bool is_infinite = magnitude == type->largest + 1 && magnitude % one == 0;
  double value = is_infinite ? INFINITY : NAN;
  if (magnitude <= type->largest)
    value = ldexp(magnitude % one + (field ? one : 0), least_exponent(type) + field - !!field);
  return bits & sign_bit(type) ? -value : value;
}

static uint64_t narrow(const Type *type, double value) {
  // 8-bit floats stop at their largest value, and the others go on to infinity.
  const uint64_t overflow = type->largest + (type->bytes > 1);
  uint64_t bits = isinf(value) ? overflow : 0;
  if (value != 0 && !isinf(value)) {
    int exponent = ilogb(value) - type->fraction_bits;
    if (exponent < least_exponent(type)) exponent = least_exponent(type);
    // `rint` rounds ties to even, and a carry out of the fraction raises the exponent.
    bits = (uint64_t)(exponent - least_exponent(type)) << type->fraction_bits;
    bits += rint(ldexp(fabs(value), -exponent));
  }
  return (bits < overflow ? bits : overflow) | (signbit(value) ? sign_bit(type) : 0);
}

// Drops what the accumulator type cannot hold.
static Value fit(const Type *type, Value value) {
  if (type->bytes == 8) return value;
  if (type->fraction_bits) return (Value){.real = (float)value.real};
  const uint64_t low = value.whole & (2 * sign_bit(type) - 1);
  return (Value){.whole = type->is_signed ? (low ^ sign_bit(type)) - sign_bit(type) : low};
}

// Operands may lie at any address, so all goes through `memcpy`.
static Value load(const Type *type, uint64_t address) {
  Value value = {0};
  memcpy(&value, (void *)address, type->bytes);
  if (type->largest) return (Value){.real = widen(type, value.whole)};
  if (type != &types[AnycclDataType_F32]) return fit(type, value);
  float single;
  memcpy(&single, &value, sizeof single);
  return (Value){.real = single};
}

static void store(const Type *type, uint64_t address, Value value) {
  if (type->fraction_bits && isnan(value.real))
    value.whole = sign_bit(type) - 1;
  else if (type->largest)
    value.whole = narrow(type, value.real);
  else if (type == &types[AnycclDataType_F32])
    memcpy(&value, &(float){value.real}, sizeof(float));
  memcpy((void *)address, &value, type->bytes);
}

static Value combine(const Type *type, AnycclOperator operator, Value a, Value b) {
  const bool is_real = type->fraction_bits;
  if (operator == AnycclOperator_Sum)
    return fit(type, is_real ? (Value){.real = a.real + b.real} : (Value){a.whole + b.whole});
  if (operator == AnycclOperator_Product)
    return fit(type, is_real ? (Value){.real = a.real * b.real} : (Value){a.whole * b.whole});
  if (is_real && (isnan(a.real) || isnan(b.real))) return isnan(a.real) ? b : a;
  bool is_less = type->is_signed ? (int64_t)a.whole < (int64_t)b.whole : a.whole < b.whole;
  if (is_real) is_less = a.real < b.real || (a.real == b.real && signbit(a.real));
  return is_less == (operator == AnycclOperator_Min) ? a : b;
}

static Value divide(const Type *type, Value value, uint32_t divisor) {
  if (type->fraction_bits)
    return fit(type, (Value){.real = value.real / fit(type, (Value){.real = divisor}).real});
  if (type->is_signed) return (Value){(int64_t)value.whole / (int64_t)divisor};
  return (Value){value.whole / divisor};
}

void run_reduction(const AnycclReduction *it) {
  const AnycclArithmetic *arithmetic = &it->arithmetic;
  const Type *type = &types[arithmetic->data_type];
  const Type *wide = type->largest ? &types[AnycclDataType_F32] : type;
#define TYPE_OF(span) ((span).flags & ANYCCL_OPERAND_WIDE ? wide : type)
#define ADDRESS(span, index) ((span).address + (index) * TYPE_OF(span)->bytes)

  const AnycclSpan first = it->sources[0];
  bool is_copy = it->source_count == 1 && !it->divisor && !(first.flags & ANYCCL_OPERAND_SCALED);
  for (uint32_t d = 0; d < it->destination_count; d++)
    is_copy &= TYPE_OF(it->destinations[d]) == TYPE_OF(first);
  for (uint32_t d = 0; is_copy && it->count && d < it->destination_count; d++)
    memmove((void *)it->destinations[d].address, (void *)first.address,
            it->count * TYPE_OF(first)->bytes);
  if (is_copy) return;

  const Value scale = arithmetic->scale_address ? load(type, arithmetic->scale_address)
                                                : load(wide, (uint64_t)&arithmetic->scale);
  for (uint64_t index = 0; index < it->count; index++) {
    Value values[ANYCCL_MAX_OPERANDS] = {{0}};
    for (uint32_t s = 0; s < it->source_count; s++) {
      const AnycclSpan span = it->sources[s];
      values[s] = load(TYPE_OF(span), ADDRESS(span, index));
      if (span.flags & ANYCCL_OPERAND_SCALED)
        values[s] = combine(wide, AnycclOperator_Product, values[s], scale);
    }
    // Neighbours in pairs, level by level.
    for (uint32_t gap = 1; gap < it->source_count; gap *= 2)
      for (uint32_t s = 0; s + gap < it->source_count; s += 2 * gap)
        values[s] = combine(wide, arithmetic->operator_, values[s], values[s + gap]);
    if (it->divisor) values[0] = divide(wide, values[0], it->divisor);
    for (uint32_t d = 0; d < it->destination_count; d++)
      store(TYPE_OF(it->destinations[d]), ADDRESS(it->destinations[d], index), values[0]);
  }
}
