#include "core/dtype.hpp"

#include <algorithm>
#include <array>

namespace stillframe {
namespace {

constexpr auto kDTypes = std::to_array<DType>({
    {"float32", 4, "F32", "FloatStorage"},
    {"bfloat16", 2, "BF16", "BFloat16Storage"},
    {"float16", 2, "F16", "HalfStorage"},
    {"float64", 8, "F64", "DoubleStorage"},
    {"int64", 8, "I64", "LongStorage"},
    {"int32", 4, "I32", "IntStorage"},
    {"int16", 2, "I16", "ShortStorage"},
    {"int8", 1, "I8", "CharStorage"},
    {"uint8", 1, "U8", "ByteStorage"},
    {"bool", 1, "BOOL", "BoolStorage"},
    {"complex64", 8, "C64", "ComplexFloatStorage"},
    {"complex128", 16, "", "ComplexDoubleStorage"},
    {"complex32", 4},
    {"uint16", 2, "U16"},
    {"uint32", 4, "U32"},
    {"uint64", 8, "U64"},
    {"float8_e4m3fn", 1, "F8_E4M3"},
    {"float8_e5m2", 1, "F8_E5M2"},
    {"float8_e4m3fnuz", 1, "F8_E4M3FNUZ"},
    {"float8_e5m2fnuz", 1, "F8_E5M2FNUZ"},
    {"float8_e8m0fnu", 1, "F8_E8M0"},
    {"float4_e2m1fn_x2", 1},
    {"bits1x8", 1},
    {"bits2x4", 1},
    {"bits4x2", 1},
    {"bits8", 1},
    {"bits16", 2},
});

}  // namespace

const DType* find_dtype(std::string_view text, std::string_view DType::* field) {
  const auto* found = std::ranges::find(kDTypes, text, field);
  return text.empty() || found == kDTypes.end() ? nullptr : found;
}

}  // namespace stillframe
