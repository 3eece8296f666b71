#pragma once

#include <vector>

#include "core/device.hpp"

namespace stillframe {

/// A box of a stored entry that target number `target` wants.
struct Wanted {
  const Entry* entry = nullptr;
  Box box;
  size_t target = 0;
};

/// The overlap of one wanted box with one stored chunk.
struct Read {
  const Wanted* wanted = nullptr;
  const Chunk* chunk = nullptr;
  Box overlap;
  /// Where the chunk's first element is in its file.
  uint64_t offset = 0;
  /// The chunk's strides in the file. Empty means row-major.
  Dims strides;
};

std::vector<Read> plan_reads(const std::vector<Wanted>& wanted);

/// The bytes of the file from the read's first element to its last.
std::pair<uint64_t, uint64_t> byte_range(const Read& read);

/// Otherwise `deliver` must be given the read's whole byte range at once.
bool can_deliver_in_parts(const Read& read);

/// Hands over the read's elements that start within the file's bytes [begin, end), found at `data`.
void deliver(const Read& read, uint64_t begin, uint64_t end, const char* data, Destination& destination);

}  // namespace stillframe
