#pragma once

#include "storage/store.hpp"

namespace stillframe {

/// Writes `content` from `offset` on with plain calls. Returns 0 or an errno value.
int write_plainly(int fd, Bytes content, uint64_t offset);

/// Writes `content` from `start` on through io_uring, or with plain calls where the system forbids that.
/// Returns 0 or an errno value.
int stream_pages(int fd, Bytes content, uint64_t start, const OnPart& on_part);

}  // namespace stillframe
