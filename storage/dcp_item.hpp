#pragma once

#include "core/planner.hpp"

/// DCP stores each chunk as a `torch.save` archive. An uncompressed ZIP with the chunk as its first
/// member is such an archive, and can be laid around bytes that are already in place.
namespace stillframe {

Margins item_margins(const Entry& entry);

/// Writes every byte of the plan's files that is not a chunk's. The files lie end to end at `image`.
void frame_items(const Plan& plan, char* image);

}  // namespace stillframe
