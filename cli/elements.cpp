#include "cli/elements.hpp"

#include <fp16.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/dtype.hpp"

namespace stillframe {
namespace {

struct Half {
  uint16_t bits = 0;

  Half() = default;
  explicit Half(float value) : bits(fp16_ieee_from_fp32_value(value)) {}
  explicit operator float() const { return fp16_ieee_to_fp32_value(bits); }
};

struct Brain {
  uint16_t bits = 0;

  Brain() = default;
  // To the nearest, and from a tie to the even one.
  explicit Brain(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

enum class Specials : uint8_t { ieee, finite, unsigned_zero };

template <int MantissaBits, int Bias, Specials Kind>
struct Float8 {
  uint8_t bits = 0;

  static float decode(int bits) {
    const int magnitude = bits & 0x7f;
    const int exponent = magnitude >> MantissaBits;
    const int mantissa = magnitude & ((1 << MantissaBits) - 1);
    const float sign = bits == magnitude ? 1 : -1;
    if (Kind == Specials::ieee && exponent == 0x7f >> MantissaBits) return mantissa == 0 ? sign * INFINITY : NAN;
    if (Kind == Specials::finite ? magnitude == 0x7f : Kind == Specials::unsigned_zero && bits == 0x80) return NAN;
    const int significand = mantissa + (exponent == 0 ? 0 : 1 << MantissaBits);
    return sign * std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - Bias - MantissaBits);
  }

  explicit operator float() const {
    static const auto table = [] {
      std::array<float, 256> values{};
      for (int code = 0; code < 256; ++code) values.at(code) = decode(code);
      return values;
    }();
    return table.at(bits);
  }
};

template <class To, class From>
To converted(From value) {
  // As in torch, the narrow types are reached through float.
  if constexpr (std::is_arithmetic_v<From> && std::is_arithmetic_v<To>) return static_cast<To>(value);
  return static_cast<To>(static_cast<float>(value));
}

using CopyRun = void (*)(const char* from, size_t count, char* to);

// Files of other formats need not align their elements.
template <class From, class To>
void convert_run(const char* __restrict from, size_t count, char* __restrict to) {
  for (size_t i = 0; i < count; ++i) {
    From value{};
    std::memcpy(&value, from + (i * sizeof(From)), sizeof(From));
    const To result = converted<To>(value);
    std::memcpy(to + (i * sizeof(To)), &result, sizeof(To));
  }
}

template <class Visit>
CopyRun with_float_type(std::string_view dtype, const Visit& visit) {
  if (dtype == "float32") return visit(float{});
  if (dtype == "bfloat16") return visit(Brain{});
  if (dtype == "float16") return visit(Half{});
  return dtype == "float64" ? visit(double{}) : nullptr;
}

CopyRun converter(std::string_view from, std::string_view to) {
  return with_float_type(
      from, [&]<class From>(From) { return with_float_type(to, []<class To>(To) { return &convert_run<From, To>; }); });
}

template <class T>
constexpr Widener kWidener{sizeof(T), [](const char* from, size_t count, double* to) {
                             convert_run<T, double>(from, count, reinterpret_cast<char*>(to));
                           }};

}  // namespace

bool is_convertible(std::string_view dtype) { return converter(dtype, dtype) != nullptr; }

Widener widener_of(const Entry& entry) {
  static const std::map<std::string_view, Widener> wideners{
      {"float64", kWidener<double>},
      {"float32", kWidener<float>},
      {"float16", kWidener<Half>},
      {"bfloat16", kWidener<Brain>},
      {"complex128", kWidener<double>},
      {"complex64", kWidener<float>},
      {"complex32", kWidener<Half>},
      {"float8_e4m3fn", kWidener<Float8<3, 7, Specials::finite>>},
      {"float8_e5m2", kWidener<Float8<2, 15, Specials::ieee>>},
      {"float8_e4m3fnuz", kWidener<Float8<3, 8, Specials::unsigned_zero>>},
      {"float8_e5m2fnuz", kWidener<Float8<2, 16, Specials::unsigned_zero>>},
      {"int64", kWidener<int64_t>},
      {"int32", kWidener<int32_t>},
      {"int16", kWidener<int16_t>},
      {"int8", kWidener<int8_t>},
      {"uint64", kWidener<uint64_t>},
      {"uint32", kWidener<uint32_t>},
      {"uint16", kWidener<uint16_t>},
  };
  const auto found = wideners.find(entry.dtype);
  return found == wideners.end() ? kWidener<uint8_t> : found->second;
}

void Gathering::add(const Entry& holder, int64_t begin, int64_t end, std::string_view dtype, char* to) {
  const int64_t item_bytes = dtype == holder.dtype ? holder.item_bytes : find_dtype(dtype)->bytes;
  for (Box& box : boxes_of_range(holder.shape, begin, end)) {
    targets_.push_back({std::exchange(to, to + (volume(box.size) * item_bytes)), dtype, item_bytes});
    wanted_.push_back({&holder, std::move(box), wanted_.size()});
  }
}

void Gathering::write(size_t target, const Box& box, const HostView& from) {
  const Target& to = targets_[target];
  const Dims to_strides = row_major_strides(wanted_[target].box.size);
  const CopyRun convert = to.dtype == from.dtype ? nullptr : converter(from.dtype, to.dtype);
  // The trailing dimensions that are contiguous on both sides make one run.
  size_t outer = box.size.size();
  int64_t run = 1;
  for (; outer > 0; run *= box.size[--outer]) {
    const size_t d = outer - 1;
    if (box.size[d] != 1 && (from.strides[d] != run || to_strides[d] != run)) break;
  }
  const auto copy = [&](const auto& self, size_t d, const char* source, char* destination) -> void {
    if (d == outer) {
      convert == nullptr ? void(std::memcpy(destination, source, run * to.item_bytes))
                         : convert(source, run, destination);
      return;
    }
    for (int64_t i = 0; i < box.size[d]; ++i)
      self(self, d + 1, source + (i * from.strides[d] * from.item_bytes),
           destination + (i * to_strides[d] * to.item_bytes));
  };
  copy(copy, 0, from.data, to.data + (position(box.offset, to_strides) * to.item_bytes));
}

}  // namespace stillframe
