#pragma once

#include <atomic>
#include <span>

#include "core/basics.hpp"
#include "storage/descriptor.hpp"

namespace stillframe {

/// A snapshot's memory, shared between a trainer and its keeper. It has no name, so only a process
/// that is handed its descriptor can reach it, and it is freed when the last such process ends.
/// Forked children get neither the mapping nor the descriptor.
class SharedBuffer : Immovable {
 public:
  SharedBuffer();
  /// Maps another process's buffer.
  explicit SharedBuffer(Descriptor file);
  ~SharedBuffer();

  /// Keeps the content. New pages are touched now, so that a capture does not wait for them. Throws
  /// if the machine or container is short of memory.
  void resize(uint64_t bytes, const std::atomic<bool>& cancelled = false);

  int descriptor() const { return file_.get(); }
  std::span<char> image() const { return mapping_.empty() ? mapping_ : mapping_.subspan(kPageBytes); }

  /// The number of the save that the image holds in full, or 0 while it is being overwritten.
  int64_t stamp() const { return mapping_.empty() ? 0 : stamp_cell().load(); }
  void set_stamp(int64_t number) { stamp_cell().store(number); }

 private:
  void map(uint64_t file_bytes);
  std::atomic_ref<int64_t> stamp_cell() const { return std::atomic_ref(*reinterpret_cast<int64_t*>(mapping_.data())); }

  Descriptor file_;
  std::span<char> mapping_;
};

}  // namespace stillframe
