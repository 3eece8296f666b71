#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "core/box.hpp"

namespace stillframe {

/// Emits the few pickle opcodes (protocol 2) that DCP's and torch's files need.
class PickleWriter {
 public:
  PickleWriter& text(std::string_view value);
  /// Takes five bytes for any value below 2^31, so that an item's size does not depend on its shape.
  PickleWriter& integer(int64_t value);
  PickleWriter& integers(const Dims& values);
  PickleWriter& global(std::string_view module, std::string_view name);
  /// Like `text` and `global`, but every use after the first takes a few bytes. The strings must
  /// outlive the writer, and no text may equal a global's name.
  PickleWriter& shared_text(std::string_view value);
  PickleWriter& shared_global(std::string_view module, std::string_view name);

  PickleWriter& real(double value);
  PickleWriter& none() { return raw("N"); }
  PickleWriter& yes() { return raw("\x88"); }
  PickleWriter& no() { return raw("\x89"); }
  PickleWriter& mark() { return raw("("); }
  PickleWriter& end_tuple() { return raw("t"); }
  PickleWriter& end_list() { return raw("l"); }
  PickleWriter& end_dict() { return raw("d"); }
  /// torch's restricted unpickler knows only these ways to make lists and dicts.
  PickleWriter& empty_list() { return raw("]"); }
  PickleWriter& empty_dict() { return raw("}"); }
  PickleWriter& append_items() { return raw("e"); }
  PickleWriter& set_items() { return raw("u"); }
  /// Calls the callable under the argument tuple.
  PickleWriter& call() { return raw("R"); }
  /// Turns the class on the stack into a blank instance.
  PickleWriter& instantiate() { return raw(")\x81"); }
  PickleWriter& set_state() { return raw("b"); }
  PickleWriter& persistent_id() { return raw("Q"); }

  std::string finish() { return std::move(raw(".").bytes_); }

 private:
  PickleWriter& raw(std::string_view bytes);
  /// Emits a reference if `key` was written before. Otherwise the caller writes it and calls `remember`.
  bool recall(std::string_view key);
  PickleWriter& remember(std::string_view key);

  std::string bytes_ = "\x80\x02";
  std::unordered_map<std::string_view, uint32_t> memo_;
};

void append_little_endian(std::string& out, uint64_t value, size_t bytes);

}  // namespace stillframe
