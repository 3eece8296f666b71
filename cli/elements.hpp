#pragma once

#include "storage/checkpoint.hpp"

/// Tensors' elements without torch.
namespace stillframe {

/// Whether it is a floating-point dtype of at least 16 bits.
bool is_convertible(std::string_view dtype);

/// Widens elements to doubles. Those of a complex or an opaque dtype become several each.
struct Widener {
  int64_t component_bytes = 1;
  void (*widen)(const char* from, size_t count, double* to) = nullptr;
};

Widener widener_of(const Entry& entry);

/// Reads ranges of tensors' row-major elements into memory.
class Gathering final : public Destination {
 public:
  /// `dtype` is the entry's own, or both are convertible.
  void add(const Entry& holder, int64_t begin, int64_t end, std::string_view dtype, char* to);
  void read_from(Checkpoint& checkpoint) { checkpoint.read(wanted_, *this); }

  void write(size_t target, const Box& box, const HostView& from) override;

 private:
  struct Target {
    char* data = nullptr;
    std::string_view dtype;
    int64_t item_bytes = 1;
  };

  std::vector<Wanted> wanted_;
  std::vector<Target> targets_;
};

}  // namespace stillframe
