#pragma once

#include "core/reshard.hpp"
#include "storage/contents.hpp"

/// Reads checkpoints that stock DCP wrote. They have no hashes, and their chunks' offsets are those
/// of whole `torch.save` archives.
namespace stillframe {

Contents parse_dcp_metadata(std::string_view bytes);

struct ByteRange {
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

/// Points `read` at the elements inside its chunk's archive, honouring their strides.
void locate_elements(const Reader& file, ByteRange archive, Read& read);

/// The pickle inside a value's archive, and the archive's tensor storages by key.
struct ArchivedValue {
  std::string pickle;
  std::map<std::string, std::string> storages;
};

ArchivedValue read_archived_value(const Reader& file, ByteRange archive);

}  // namespace stillframe
