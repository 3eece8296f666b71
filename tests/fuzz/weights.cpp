#include "fuzzing.hpp"
#include "storage/weight_files.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace stillframe;
  return fuzz(data, size, [](std::string_view bytes) {
    const MemoryReader file(bytes, nullptr);
    const FileTensors found = bytes.starts_with("PK") ? parse_torch_save(file) : parse_safetensors(file);
    for (const Entry& entry : found.entries) {
      for (const Chunk& chunk : entry.chunks) {
        if (chunk.offset >= bytes.size()) std::abort();
      }
    }
  });
}
