#include "storage/torch_reader.hpp"

#include <utility>

#include "core/dtype.hpp"
#include "core/error.hpp"
#include "storage/weight_files.hpp"
#include "storage/zip_reader.hpp"

namespace stillframe {
namespace {

using Kind = Pickled::Kind;

// Each tensor's name repeats those of its containers, so long ones would let a small file fill the memory.
constexpr size_t kMaxNameBytes = 2048;

class TensorFinder {
 public:
  explicit TensorFinder(const Reader& file) : zip_(file, 0, file.size()) {}

  FileTensors find() && {
    if (zip_.contains("byteorder") && zip_.read("byteorder") != "little") throw Error("it is big-endian");
    const std::string bytes = zip_.read("data.pkl");
    visit(Pickle(bytes).root(), {});
    if (found_.entries.empty()) throw Error("it holds no dict of plain tensors. Save a model's state_dict()");
    return std::move(found_);
  }

 private:
  void visit(const Pickled& node, const Entry& at) {
    const auto descend = [&](const Pickled& child, Key key) {
      if (child.items.empty()) return;
      Entry inner = at;
      append_key(inner, key);
      if (inner.name.size() > kMaxNameBytes) throw Error("it has a name of over ", kMaxNameBytes, " bytes");
      visit(child, inner);
    };
    if (const auto tensor = as_tensor(node)) {
      if (!at.path.empty()) add(at, *tensor);
    } else if (node.kind == Kind::call) {
      visit(node.at(Pickled::kDictItems), at);
    } else if (node.kind == Kind::dict) {
      for (size_t i = 0; i < node.items.size(); i += 2) {
        const Pickled& key = node.at(i);
        if (key.kind == Kind::text) descend(node.at(i + 1), {key.text});
        if (key.kind == Kind::integer) descend(node.at(i + 1), {std::to_string(key.integer)});
      }
    } else if (node.kind == Kind::list || node.kind == Kind::tuple) {
      for (size_t i = 0; i < node.items.size(); ++i) descend(node.at(i), {std::to_string(i), true});
    }
  }

  void add(Entry entry, const PickledTensor& tensor) {
    const DType* dtype = find_dtype(tensor.dtype);
    if (dtype == nullptr) throw Error("'", entry.name, "' has a dtype that is not supported");
    entry.dtype = dtype->name;
    entry.item_bytes = dtype->bytes;
    entry.shape = tensor.shape;
    validate(entry);
    if (volume(entry.shape) > 0) place(entry, tensor);
    found_.entries.push_back(std::move(entry));
  }

  void place(Entry& entry, const PickledTensor& tensor) {
    const auto [start, bytes] = zip_.locate(tensor.storage_member);
    if (!lies_in_storage(tensor, bytes / entry.item_bytes)) throw Damage("'", entry.name, "' lies outside its storage");
    const uint64_t offset = start + (tensor.offset * entry.item_bytes);
    const auto [first, added] =
        first_names_.try_emplace({offset, entry.dtype, tensor.shape, tensor.strides}, entry.name);
    if (!added) {
      entry.alias_of = first->second;
      return;
    }
    entry.chunks.push_back({whole(entry.shape), 0, offset});
    if (tensor.strides != row_major_strides(entry.shape)) found_.strides[entry.name] = tensor.strides;
  }

  ZipReader zip_;
  FileTensors found_;
  std::map<std::tuple<uint64_t, std::string, Dims, Dims>, std::string> first_names_;
};

}  // namespace

std::optional<PickledTensor> as_tensor(const Pickled& node) {
  if (node.kind != Kind::call) return std::nullopt;
  // A tensor with attributes is rebuilt through a call that names the real function and its arguments.
  const bool indirect = node.global_name() == "_rebuild_from_type_v2";
  const std::string_view function = (indirect ? node.at(Pickled::kArguments).at(0) : node).global_name();
  const Pickled& arguments = indirect ? node.at(Pickled::kArguments).at(2) : node.at(Pickled::kArguments);
  if (function.starts_with("_rebuild_parameter")) return as_tensor(arguments.at(0));
  const bool names_dtype = function == "_rebuild_tensor_v3";
  if (!function.starts_with("_rebuild_")) return std::nullopt;
  if (!names_dtype && function != "_rebuild_tensor_v2")
    throw Error("it holds a sparse, quantized, distributed or other special tensor (", function, ")");
  const Pickled& flags = arguments.at(arguments.items.size() - 1);
  if (flags.find("conj") != nullptr || flags.find("neg") != nullptr)
    throw Error("it holds a lazily conjugated or negated tensor. Save it after resolve_conj() and resolve_neg()");
  const Pickled& storage = arguments.at(0).at(0);
  const DType* dtype = find_dtype(storage.at(1).global_name(), &DType::storage);
  std::string_view dtype_name = dtype == nullptr ? "" : dtype->name;
  if (names_dtype) dtype_name = arguments.at(6).global_name();
  return PickledTensor{dtype_name, concat("data/", storage.at(2).as_text()), arguments.at(1).as_integer(),
                       arguments.at(2).as_dims(), arguments.at(3).as_dims()};
}

bool lies_in_storage(const PickledTensor& tensor, uint64_t elements) {
  if (tensor.offset < 0 || tensor.strides.size() != tensor.shape.size()) return false;
  __int128_t last = tensor.offset;
  for (size_t d = 0; d < tensor.shape.size(); ++d) {
    if (tensor.strides[d] < 0 || std::cmp_greater(tensor.strides[d], kMaxTensorBytes)) return false;
    last += static_cast<__int128_t>(tensor.shape[d] - 1) * tensor.strides[d];
  }
  return std::cmp_less(static_cast<int64_t>(std::min<__int128_t>(last, INT64_MAX)), elements);
}

FileTensors parse_torch_save(const Reader& file) { return TensorFinder(file).find(); }

}  // namespace stillframe
