#include "fuzzing.hpp"
#include "storage/dcp_reader.hpp"
#include "storage/pickle_reader.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace stillframe;
  return fuzz(data, size, [](std::string_view bytes) {
    Pickle(bytes).fingerprint();
    parse_dcp_metadata(bytes);
  });
}
