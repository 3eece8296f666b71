#include "storage/index.hpp"

#include "fuzzing.hpp"
#include "storage/dcp_metadata.hpp"
#include "storage/manifest.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace stillframe;
  return fuzz(data, size, [](std::string_view bytes) {
    if (bytes.starts_with('{')) parse_manifest(bytes, "the manifest");
    const RankIndex index = decode_index(bytes, "the index");
    const Contents contents = merge_indexes("a-1", {index, index});
    dcp_metadata(contents.catalog, std::vector<std::string>(contents.files.size()));
  });
}
