#pragma once

#include <nlohmann/json.hpp>

#include "core/error.hpp"

namespace stillframe {

/// Throws Damage, which names `where`, for text that is no JSON object or nests deeper than any such file does.
inline nlohmann::json parse_json(std::string_view text, const std::string& where) {
  constexpr int kMaxDepth = 8;
  // The parser's own callback for this takes quadratic time on an object of many objects.
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      quoted = !quoted;
    } else if (!quoted) {
      depth += static_cast<int>(text[i] == '{' || text[i] == '[') - static_cast<int>(text[i] == '}' || text[i] == ']');
    }
    if (depth > kMaxDepth) throw Damage(where, " nests deeper than ", kMaxDepth, " levels");
  }
  auto value = nlohmann::json::parse(text, nullptr, false);
  if (!value.is_object()) throw Damage(where, " is malformed");
  return value;
}

}  // namespace stillframe
