#pragma once

#include "core/reshard.hpp"
#include "storage/index.hpp"

/// Reads checkpoints that stock DCP wrote. They have no hashes, and their chunks' offsets are those
/// of whole `torch.save` archives.
namespace stillframe {

/// The size of a torch dtype by name, or 0 if there is no such dtype.
using ItemBytesOf = std::function<int64_t(const std::string& dtype)>;

struct DcpContents {
  Plan plan;
  std::vector<std::string> file_names;
  /// The length of the archive that starts at (file, offset).
  std::map<std::pair<int32_t, uint64_t>, uint64_t> archive_bytes;
};

DcpContents parse_dcp_metadata(std::string_view bytes, const ItemBytesOf& item_bytes_of);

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
