#pragma once

#include "storage/pickle_writer.hpp"

/// The parts of a `torch.save` archive that lie around its tensors' bytes.
namespace stillframe {

/// A row-major tensor whose storage is the archive's member `data/<storage_key>`.
void pickle_tensor(PickleWriter& out, const std::string& dtype, const Dims& shape, const std::string& storage_key,
                   uint64_t bytes);

/// An uncompressed ZIP. CRCs are zero, as torch itself writes them when asked to save time.
class ZipWriter {
 public:
  /// What goes before a member's content, so that the content starts at a multiple of `alignment`.
  std::string member(std::string_view name, uint64_t bytes, uint64_t alignment = 1);
  /// What goes after the last member's content.
  std::string end() const;

 private:
  std::string directory_;
  uint64_t position_ = 0;
  uint64_t members_ = 0;
};

}  // namespace stillframe
