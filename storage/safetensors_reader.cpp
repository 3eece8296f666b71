#include <algorithm>

#include "core/dtype.hpp"
#include "storage/json_file.hpp"
#include "storage/weight_files.hpp"

namespace stillframe {
namespace {

// The format's own limit.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

std::vector<int64_t> counts(const nlohmann::json& list) {
  if (!list.is_array() || !std::ranges::all_of(list, &nlohmann::json::is_number_unsigned))
    throw Damage("its header is malformed");
  return list;
}

}  // namespace

FileTensors parse_safetensors(const Reader& file) {
  Scratch scratch;
  const uint64_t header_bytes = little_endian(file.read(0, 8, scratch));
  check_limit(header_bytes, kMaxHeaderBytes, "its header");
  const uint64_t start = 8 + header_bytes;
  if (start > file.size()) throw Damage("it is cut short");
  const Bytes text = file.read(8, header_bytes, scratch);
  const nlohmann::json header = parse_json({text.data(), text.size()}, "its header");

  std::vector<std::pair<std::vector<int64_t>, Entry>> placed;
  try {
    for (const auto& [name, record] : header.items()) {
      if (name == "__metadata__") continue;
      const std::string code = record.at("dtype");
      const DType* dtype = find_dtype(code, &DType::safetensors);
      if (dtype == nullptr) throw Error("'", name, "' has the dtype ", code, ", which is not supported");
      Entry entry{.dtype = std::string(dtype->name), .item_bytes = dtype->bytes, .shape = counts(record.at("shape"))};
      append_key(entry, {name});
      validate(entry);
      placed.emplace_back(counts(record.at("data_offsets")), std::move(entry));
    }
  } catch (const nlohmann::json::exception&) {
    throw Damage("its header is malformed");
  }

  std::ranges::stable_sort(placed, {}, [](const auto& one) -> const auto& { return one.first; });
  FileTensors tensors;
  int64_t end = 0;
  for (auto& [range, entry] : placed) {
    const auto bytes = static_cast<int64_t>(entry.bytes_of(whole(entry.shape)));
    if (range != std::vector{end, end + bytes}) throw Damage("its header gives '", entry.name, "' the wrong bytes");
    if (start + end + bytes > file.size()) throw Damage("it is cut short, at '", entry.name, "'");
    if (bytes > 0) entry.chunks.push_back({whole(entry.shape), 0, start + end});
    end += bytes;
    tensors.entries.push_back(std::move(entry));
  }
  return tensors;
}

}  // namespace stillframe
