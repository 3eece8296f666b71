#include "storage/store.hpp"

#include <sys/mman.h>

#include <cstdlib>

#include "core/error.hpp"

namespace stillframe {

char* Scratch::reserve(size_t bytes) {
  if (bytes > bytes_ || !memory_) {
    // Huge pages make both the first touch and direct I/O several times cheaper.
    const size_t alignment = bytes >= 2 * kMiB ? 2 * kMiB : kPageBytes;
    bytes_ = round_up(std::max<size_t>(bytes, 1), alignment);
    memory_.reset(std::aligned_alloc(alignment, bytes_), std::free);
    if (!memory_) throw Error("no memory for a buffer of ", format_bytes(bytes));
    if (alignment > kPageBytes) madvise(memory_.get(), bytes_, MADV_HUGEPAGE);
  }
  return static_cast<char*>(memory_.get());
}

Bytes MemoryReader::read(uint64_t offset, uint64_t bytes, Scratch& /*scratch*/) const {
  if (offset >= size()) return {};
  const Bytes part = content_.subspan(offset, std::min(bytes, size() - offset));
  // For another process's pages, one call is far cheaper than a fault for every few.
  madvise(const_cast<char*>(part.data()), part.size(), MADV_POPULATE_READ);
  return part;
}

std::string Store::read_all(const std::string& path, uint64_t limit) const {
  const auto reader = open(path);
  if (reader->size() > limit) {
    throw Damage(locate(path), " has ", format_bytes(reader->size()), ", over the limit of ", format_bytes(limit));
  }
  Scratch scratch;
  const Bytes content = reader->read(0, reader->size(), scratch);
  return {content.begin(), content.end()};
}

void Store::write_atomically(const std::string& path, Bytes content) {
  write(path + ".partial", content);
  rename(path + ".partial", path);
}

std::string join(std::string_view folder, std::string_view name) {
  return folder.empty() ? std::string(name) : std::string(folder).append("/").append(name);
}

bool is_plain_name(std::string_view name) {
  return !name.empty() && name.size() < 256 && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\0", 2)) == std::string_view::npos;
}

}  // namespace stillframe
