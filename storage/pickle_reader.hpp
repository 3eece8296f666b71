#pragma once

#include <deque>
#include <string_view>
#include <vector>

#include "core/box.hpp"

namespace stillframe {

/// A value in a pickle, as plain data. A call is recorded, never made.
struct Pickled {
  enum class Kind : uint8_t {
    none,
    boolean,
    integer,
    big_integer,  ///< `text` holds it in little-endian two's complement.
    real,         ///< `integer` holds its bits.
    text,
    bytes,
    byte_array,
    tuple,
    list,
    dict,  ///< `items` holds keys and values in turn.
    set,
    frozen_set,
    global,         ///< `items` holds the module and the name.
    persistent_id,  ///< `items` holds the id.
    call,           ///< `items` is indexed by CallPart.
  };
  enum CallPart : uint8_t { kCallable, kArguments, kState, kListItems, kDictItems };

  Kind kind = Kind::none;
  int64_t integer = 0;
  std::string_view text;
  std::vector<Pickled*> items;

  /// These throw Damage if the value is something else.
  const Pickled& at(size_t index) const;
  int64_t as_integer() const;
  std::string_view as_text() const;
  /// A tuple of integers, or a torch.Size.
  Dims as_dims() const;
  /// The name of a global, or of the global that a call calls.
  std::string_view global_name() const;
  /// The value under a text key, in a dict or in an object's state. Null if there is none.
  const Pickled* find(std::string_view key) const;
  const Pickled& operator[](std::string_view key) const;
};

constexpr int kMaxPickleDepth = 200;

/// Parses protocols 2 to 5. It points into `bytes`, which must outlive it. Throws Damage for a
/// malformed pickle, and for one that is cyclic, too deep, or far larger than its bytes when expanded.
class Pickle : Immovable {
 public:
  explicit Pickle(std::string_view bytes);

  const Pickled& root() const { return *root_; }
  /// Equal for equal values, whatever the order of their sets and dicts.
  uint64_t fingerprint() const;

 private:
  std::deque<Pickled> nodes_;
  const Pickled* root_ = nullptr;
};

}  // namespace stillframe
