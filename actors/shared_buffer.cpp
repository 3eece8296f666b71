#include "actors/shared_buffer.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <memory>
#include <mutex>
#include <set>

#include "actors/host_memory.hpp"
#include "core/error.hpp"

namespace stillframe {
namespace {

constexpr int kMadviseCollapse = 25;  // Linux 6.1; older C libraries do not name it.
constexpr uint64_t kHugePageBytes = 2 * kMiB;
constexpr uint64_t kGrowthBytes = 64 * kMiB;
constexpr uint64_t kMemoryLeftFree = 128 * kMiB;

// A DataLoader worker that kept a descriptor would keep the whole snapshot's memory.
struct OpenBuffers {
  std::mutex mutex;
  std::set<int> descriptors;
};

OpenBuffers& open_buffers() {
  static OpenBuffers* const buffers = [] {
    pthread_atfork([] { open_buffers().mutex.lock(); }, [] { open_buffers().mutex.unlock(); },
                   [] {
                     for (const int fd : std::exchange(open_buffers().descriptors, {})) ::close(fd);
                     open_buffers().mutex.unlock();
                   });
    return new OpenBuffers;
  }();
  return *buffers;
}

// Scattered small pages halve the rate of direct I/O, and are slow to map in a second process. Most
// systems give shared memory huge pages only when asked to collapse it, which needs one page in each.
void allocate(std::span<char> memory) {
  for (uint64_t page = 0; page < memory.size(); page += kHugePageBytes) memory[page] = 0;
  ::madvise(memory.data(), memory.size(), kMadviseCollapse);
  for (uint64_t page = 0; page < memory.size(); page += kPageBytes) memory[page] = 0;
}

Descriptor create_memory_file() {
  Descriptor file(::memfd_create("stillframe", MFD_CLOEXEC));
  if (!file || ::fchmod(file.get(), 0600) != 0) throw Error("cannot create shared memory: ", system_message());
  return file;
}

}  // namespace

SharedBuffer::SharedBuffer() : SharedBuffer(create_memory_file()) {}

SharedBuffer::SharedBuffer(Descriptor file) : file_(std::move(file)) {
  struct stat status{};
  if (::fstat(file_.get(), &status) != 0) throw Error("cannot examine shared memory: ", system_message());
  if (status.st_size > 0) map(status.st_size);
  const std::scoped_lock lock(open_buffers().mutex);
  open_buffers().descriptors.insert(file_.get());
}

SharedBuffer::~SharedBuffer() {
  if (!mapping_.empty()) ::munmap(mapping_.data(), mapping_.size());
  const std::scoped_lock lock(open_buffers().mutex);
  if (open_buffers().descriptors.erase(file_.get()) == 0) file_.release();  // A fork has closed it.
}

void SharedBuffer::map(uint64_t file_bytes) {
  if (!mapping_.empty()) ::munmap(mapping_.data(), mapping_.size());
  mapping_ = {};
  // Huge pages are mapped only at an aligned address, so reserve more and give the ends back.
  size_t room = file_bytes + kHugePageBytes;
  void* const reserved = ::mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  void* address = reserved;
  if (reserved == MAP_FAILED || ::mmap(std::align(kHugePageBytes, file_bytes, address, room), file_bytes,
                                       PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file_.get(), 0) == MAP_FAILED) {
    throw Error("cannot map ", format_bytes(file_bytes), " of shared memory: ", system_message());
  }
  mapping_ = {static_cast<char*>(address), file_bytes};
  ::munmap(reserved, file_bytes + kHugePageBytes - room);
  ::munmap(mapping_.data() + file_bytes, room - file_bytes);
  for (const int advice : {MADV_DONTFORK, MADV_DONTDUMP, MADV_HUGEPAGE}) ::madvise(address, file_bytes, advice);
}

void SharedBuffer::resize(uint64_t bytes, const std::atomic<bool>& cancelled) {
  const uint64_t target = kPageBytes + round_up(bytes, kPageBytes);
  // In steps, so that ranks that grow their buffers at the same time see each other's use.
  while (mapping_.size() != target && !cancelled) {
    const uint64_t before = mapping_.size();
    const uint64_t after = std::min(target, before + kGrowthBytes);
    if (const uint64_t available = available_memory();
        after > before && target - before + kMemoryLeftFree > available) {
      throw Error("too little host memory for a snapshot: it needs ", format_bytes(target - before), " more, and ",
                  format_bytes(available), " is available, of which ", format_bytes(kMemoryLeftFree),
                  " must stay free");
    }
    if (::ftruncate(file_.get(), static_cast<off_t>(after)) != 0)
      throw Error("cannot resize shared memory: ", system_message());
    map(after);
    if (after > before) allocate(mapping_.subspan(before));
  }
  if (!cancelled) ::madvise(mapping_.data(), mapping_.size(), MADV_POPULATE_WRITE);
}

}  // namespace stillframe
