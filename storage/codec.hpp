#pragma once

#include <msgpack.hpp>
#include <string>
#include <string_view>
#include <variant>

#include "core/basics.hpp"
#include "core/error.hpp"

/// MessagePack for any struct with STILLFRAME_FIELDS: an array of its fields, in order.
namespace stillframe {
namespace codec_detail {

template <class T>
concept Record = requires(T record) { record.fields(); };

template <class T, template <class...> class Template>
constexpr bool kIs = false;
template <template <class...> class Template, class... Arguments>
constexpr bool kIs<Template<Arguments...>, Template> = true;

struct Output {
  std::string bytes;
  void write(const char* data, size_t size) { bytes.append(data, size); }
};

template <class T>
void pack(msgpack::packer<Output>& out, const T& value) {
  if constexpr (Record<T>) {
    out.pack_array(std::tuple_size_v<decltype(value.fields())>);
    std::apply([&](const auto&... field) { (codec_detail::pack(out, field), ...); }, value.fields());
  } else if constexpr (kIs<T, std::vector>) {
    out.pack_array(static_cast<uint32_t>(value.size()));
    for (const auto& item : value) codec_detail::pack(out, item);
  } else if constexpr (kIs<T, std::variant>) {
    out.pack_array(2).pack(value.index());
    std::visit([&](const auto& alternative) { codec_detail::pack(out, alternative); }, value);
  } else if constexpr (std::is_enum_v<T>) {
    out.pack(static_cast<std::underlying_type_t<T>>(value));
  } else {
    out.pack(value);
  }
}

inline std::span<const msgpack::object> items(const msgpack::object& object, size_t at_least = 0) {
  if (object.type != msgpack::type::ARRAY || object.via.array.size < at_least) throw msgpack::type_error();
  return {object.via.array.ptr, object.via.array.size};
}

template <class T, size_t Index = 0>
void unpack(const msgpack::object& object, T& value) {
  if constexpr (Record<T>) {
    [[maybe_unused]] auto item = items(object, std::tuple_size_v<decltype(value.fields())>).begin();
    std::apply([&](auto&... field) { (codec_detail::unpack(*item++, field), ...); }, value.fields());
  } else if constexpr (kIs<T, std::vector>) {
    for (const msgpack::object& item : items(object)) codec_detail::unpack(item, value.emplace_back());
  } else if constexpr (kIs<T, std::variant>) {
    if constexpr (Index == std::variant_size_v<T>) {
      throw msgpack::type_error();
    } else if (items(object, 2)[0].as<size_t>() == Index) {
      codec_detail::unpack(items(object)[1], value.template emplace<Index>());
    } else {
      codec_detail::unpack<T, Index + 1>(object, value);
    }
  } else if constexpr (std::is_enum_v<T>) {
    value = static_cast<T>(object.as<std::underlying_type_t<T>>());
  } else {
    object.convert(value);
  }
}

}  // namespace codec_detail

template <class T>
std::string encode(const T& value) {
  codec_detail::Output output;
  msgpack::packer<codec_detail::Output> packer(output);
  codec_detail::pack(packer, value);
  return std::move(output.bytes);
}

/// Throws Damage, which names `what`, unless `bytes` hold a T.
template <class T>
T decode(std::string_view bytes, std::string_view what) {
  constexpr size_t kMaxDepth = 12;
  constexpr size_t kMaxItems = size_t{1} << 23;
  try {
    // No array or string is longer than the bytes that spell it.
    const msgpack::unpack_limit limit(std::min(bytes.size(), kMaxItems), 0, bytes.size(), 0, 0, kMaxDepth);
    const auto borrow_strings = [](msgpack::type::object_type, size_t, void*) { return true; };
    const msgpack::object_handle handle = msgpack::unpack(bytes.data(), bytes.size(), borrow_strings, nullptr, limit);
    T value{};
    codec_detail::unpack(handle.get(), value);
    return value;
  } catch (const msgpack::unpack_error&) {
    throw Damage(what, " is malformed");
  } catch (const msgpack::type_error&) {
    throw Damage(what, " is malformed");
  }
}

}  // namespace stillframe
