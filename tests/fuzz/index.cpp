#include "storage/index.hpp"

#include "fuzzing.hpp"
#include "storage/contents.hpp"
#include "storage/dcp_metadata.hpp"
#include "storage/manifest.hpp"
#include "storage/roster.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace stillframe;
  return fuzz(data, size, [](std::string_view bytes) {
    if (bytes.starts_with('{')) parse_manifest(bytes, "the manifest");
    if (!bytes.starts_with('\x93'))
      Roster(std::make_unique<MemoryReader>(bytes, nullptr), "a-1", "the roster").record(1);
    const Contents contents = merge_indexes("a-1", 2, 1, [&](size_t) { return decode_index(bytes, "the index"); });
    dcp_metadata({{&contents.catalog, std::vector<std::string>(contents.files.size())}});
  });
}
