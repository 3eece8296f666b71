#include "cli/plain_values.hpp"

#include <bit>
#include <cmath>

#include "core/error.hpp"

namespace stillframe {
namespace {

using Kind = Pickled::Kind;

constexpr size_t kSummaryBytes = 60;

// Schedulers leave NumPy's scalars in parameter groups, and ordered dicts are dicts.
Pickled simplified(const Pickled& value) {
  if (value.kind != Kind::call) return value;
  if (value.global_name() == "OrderedDict") return value.at(Pickled::kDictItems);
  const Pickled& arguments = value.at(Pickled::kArguments);
  if (value.global_name() != "scalar" || arguments.items.size() != 2 || arguments.at(0).kind != Kind::call)
    return value;
  const std::string_view type = arguments.at(0).at(Pickled::kArguments).at(0).text;
  const uint64_t bits = little_endian(arguments.at(1).text);
  if (type == "<i8" || type == "<f8") return {type == "<i8" ? Kind::integer : Kind::real, static_cast<int64_t>(bits)};
  if (type != "<f4") return value;
  return {Kind::real, std::bit_cast<int64_t, double>(std::bit_cast<float>(static_cast<uint32_t>(bits)))};
}

std::string description_of(const Pickled& value) {
  if (value.kind == Kind::call || value.kind == Kind::global) return concat("<", value.global_name(), ">");
  return concat("<", value.kind == Kind::big_integer ? "an integer of " : "", value.text.size(), " bytes>");
}

}  // namespace

Json value_as_json(const Pickled& value) {
  const Pickled plain = simplified(value);
  Json result = Json::array();
  switch (plain.kind) {
    case Kind::none: return nullptr;
    case Kind::boolean: return plain.integer != 0;
    case Kind::integer: return plain.integer;
    case Kind::real: {
      const auto real = std::bit_cast<double>(plain.integer);
      return std::isfinite(real) ? Json(real) : Json(concat("<", real, ">"));
    }
    case Kind::text: return plain.text;
    case Kind::tuple:
    case Kind::list:
    case Kind::set:
    case Kind::frozen_set:
      for (const Pickled* item : plain.items) result.push_back(value_as_json(*item));
      return result;
    case Kind::dict:
      result = Json::object();
      for (size_t i = 0; i < plain.items.size(); i += 2) {
        const Json key = value_as_json(plain.at(i));
        // Inserting by key would search all the others.
        result.get_ref<Json::object_t&>().emplace_back(key.is_string() ? key.get<std::string>() : dump_json(key),
                                                       value_as_json(plain.at(i + 1)));
      }
      return result;
    default: return description_of(plain);
  }
}

std::string summarise_value(const Pickled& value) {
  const std::string text = dump_json(value_as_json(value));
  return text.size() <= kSummaryBytes ? text : text.substr(0, kSummaryBytes) + "...";
}

bool holds_non_finite(const Pickled& value) {
  const Pickled plain = simplified(value);
  if (plain.kind == Kind::real) return !std::isfinite(std::bit_cast<double>(plain.integer));
  return std::ranges::any_of(plain.items, [](const Pickled* item) { return holds_non_finite(*item); });
}

void repickle(const Pickled& value, const std::string& name, PickleWriter& out) {
  const Pickled plain = simplified(value);
  const auto items = [&]() -> PickleWriter& {
    out.mark();
    for (const Pickled* item : plain.items) repickle(*item, name, out);
    return out;
  };
  switch (plain.kind) {
    case Kind::none: out.none(); break;
    case Kind::boolean: plain.integer != 0 ? out.yes() : out.no(); break;
    case Kind::integer: out.integer(plain.integer); break;
    case Kind::real: out.real(std::bit_cast<double>(plain.integer)); break;
    case Kind::text: out.text(plain.text); break;
    case Kind::tuple: items().end_tuple(); break;
    case Kind::list:
      out.empty_list();
      items().append_items();
      break;
    case Kind::dict:
      out.empty_dict();
      items().set_items();
      break;
    default:
      throw Error("'", name, "' holds ", description_of(plain),
                  ", which a .pt file of plain data cannot. Export to safetensors instead");
  }
}

}  // namespace stillframe
