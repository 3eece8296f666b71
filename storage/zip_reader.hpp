#pragma once

#include <map>
#include <string>

#include "storage/store.hpp"

namespace stillframe {

/// Finds the members of an uncompressed `torch.save` archive that lies somewhere in a file. Names
/// leave out the archive's top folder. Throws Damage for anything malformed.
class ZipReader {
 public:
  ZipReader(const Reader& file, uint64_t start, uint64_t bytes);

  std::vector<std::string> names() const;
  bool contains(const std::string& name) const { return members_.contains(name); }
  /// The member's offset in the file, and its size.
  std::pair<uint64_t, uint64_t> locate(const std::string& name);
  std::string read(const std::string& name);

 private:
  struct Member {
    uint64_t header = 0;
    uint64_t bytes = 0;
  };

  /// Bytes of the archive, valid until the next call. Neighbouring calls share one read.
  std::string_view fetch(uint64_t offset, uint64_t bytes);
  void read_directory(std::string_view directory);

  const Reader* file_;
  uint64_t start_;
  uint64_t bytes_;
  std::map<std::string, Member> members_;
  Scratch scratch_;
  Bytes fetched_;
  uint64_t fetched_at_ = 0;
};

}  // namespace stillframe
