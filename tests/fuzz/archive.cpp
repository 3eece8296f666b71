#include "fuzzing.hpp"
#include "storage/dcp_reader.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace stillframe;
  return fuzz(data, size, [](std::string_view bytes) {
    // The first archive of a data file, or else all of the input.
    const size_t end = bytes.find("PK\5\6");
    const ByteRange archive{std::min(bytes.find("PK\3\4"), bytes.size()), 0};
    const ByteRange first{archive.offset, (end == std::string_view::npos ? bytes.size() : end + 22) - archive.offset};
    const MemoryReader file(bytes, nullptr);
    read_archived_value(file, first);
    const Entry entry{.dtype = "float32", .item_bytes = 4, .shape = {6, 6}, .chunks = {{whole({6, 6})}}};
    const std::vector<Wanted> wanted{{&entry, whole(entry.shape), 0}};
    locate_elements(file, first, plan_reads(wanted).front());
  });
}
