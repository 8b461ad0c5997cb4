// The integer steps that a rule is made of. `ir/symbols.py` records them, and has the same operations.

#pragma once

#include <bit>
#include <compare>
#include <cstdint>
#include <numeric>

namespace torch_native {

// clang-format off
enum class Operation : uint16_t {
  kLess, kAtMost, kEqual, kUnequal, kFloatLess, kFloatAtMost,
  kAdd, kSubtract, kMultiply, kDivide, kModulo, kShiftLeft, kShiftRight, kAnd, kOr, kGcd, kBitLength,
  kToFloat, kFloatAdd, kFloatMultiply, kFloatDivide, kFloat32Bits,
};
// clang-format on

struct Step {
  Operation operation;
  uint16_t left;  // registers, of which the first holds the constant
  uint16_t right;
  int64_t constant;

  auto operator<=>(const Step&) const = default;

  // False if it is a guard that does not hold, or if its result would not be Python's.
  [[gnu::always_inline]] bool evaluate(int64_t* registers, int64_t& result) const {
    registers[0] = constant;
    int64_t a = registers[left];
    int64_t b = registers[right];
    switch (operation) {
      using enum Operation;
      case kLess:
        return a < b;
      case kAtMost:
        return a <= b;
      case kEqual:
        return a == b;
      case kUnequal:
        return a != b;
      case kFloatLess:
        return real(a) < real(b);
      case kFloatAtMost:
        return real(a) <= real(b);
      case kAdd:
        return !__builtin_add_overflow(a, b, &result);
      case kSubtract:
        return !__builtin_sub_overflow(a, b, &result);
      case kMultiply:
        return !__builtin_mul_overflow(a, b, &result);
      case kDivide:
        if (b <= 0) return false;
        result = a / b - (a % b < 0);
        return true;
      case kModulo:
        if (b <= 0) return false;
        result = a % b + (a % b < 0 ? b : 0);
        return true;
      case kShiftLeft:
        return uint64_t(b) < 63 && !__builtin_mul_overflow(a, int64_t(1) << b, &result);
      case kShiftRight:
        if (uint64_t(b) > 63) return false;
        result = a >> b;
        return true;
      case kAnd:
        result = a & b;
        return true;
      case kOr:
        result = a | b;
        return true;
      case kGcd:
        result = std::gcd(magnitude(a), magnitude(b));
        return result >= 0;
      case kBitLength:
        result = std::bit_width(magnitude(a));
        return true;
      case kToFloat:
        result = bits(double(a));
        return magnitude(a) <= uint64_t(1) << 53;
      case kFloatAdd:
        result = bits(real(a) + real(b));
        return true;
      case kFloatMultiply:
        result = bits(real(a) * real(b));
        return true;
      case kFloatDivide:
        result = bits(real(a) / real(b));
        return real(b) != 0;
      case kFloat32Bits:
        result = std::bit_cast<uint32_t>(float(real(a)));
        return true;
    }
    return false;
  }

 private:
  static double real(int64_t bits) { return std::bit_cast<double>(bits); }
  static int64_t bits(double real) { return std::bit_cast<int64_t>(real); }
  static uint64_t magnitude(int64_t value) { return value < 0 ? -uint64_t(value) : value; }
};

}  // namespace torch_native
