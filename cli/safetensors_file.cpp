#include <utility>

#include "cli/output_file.hpp"
#include "cli/plain_values.hpp"
#include "core/dtype.hpp"
#include "core/error.hpp"

namespace stillframe {

OutputFile safetensors_file(std::string name, const std::vector<const Exported*>& items) {
  nlohmann::json metadata{{"format", "pt"}};
  std::vector<const Exported*> tensors;
  for (const Exported* item : items) {
    if (item->name == "__metadata__") throw Error("safetensors cannot hold an entry that is named __metadata__");
    if (item->holder->is_value()) {
      metadata.emplace(item->name, dump_json(value_as_json(Pickle(item->pickle).root())));
    } else if (item->same_as.empty()) {
      tensors.push_back(item);
    } else {
      metadata.emplace(item->name, item->same_as);  // As safetensors' own save_model records a tie.
    }
  }
  // The format allows no gaps, so this order is what keeps every tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(), &Exported::item_bytes);

  std::string header = "{\"__metadata__\":" + metadata.dump(-1, ' ', true, Json::error_handler_t::replace);
  uint64_t end = 0;
  for (const Exported* tensor : tensors) {
    const DType* dtype = find_dtype(tensor->dtype);
    if (dtype == nullptr || dtype->safetensors.empty())
      throw Error("safetensors has no dtype for '", tensor->name, "', which is ", tensor->dtype,
                  ". Export to a .pt file");
    const uint64_t begin = std::exchange(end, end + tensor->bytes());
    header += concat(",", dump_json(tensor->name), R"(:{"dtype":")", dtype->safetensors, R"(","shape":)",
                     format_dims(tensor->holder->shape), R"(,"data_offsets":[)", begin, ",", end, "]}");
  }
  header += '}';
  header.resize(round_up(header.size(), 8), ' ');

  std::string length;
  append_little_endian(length, header.size(), 8);
  OutputFile file(std::move(name));
  file.add(length + header);
  for (const Exported* tensor : tensors) file.add(*tensor);
  return file;
}

}  // namespace stillframe
