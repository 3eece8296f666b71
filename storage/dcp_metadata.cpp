#include "storage/dcp_metadata.hpp"

#include "core/text.hpp"
#include "storage/dcp_item.hpp"
#include "storage/pickle_writer.hpp"

namespace stillframe {
namespace {

constexpr std::string_view kMetadataModule = "torch.distributed.checkpoint.metadata";

PickleWriter& begin_object(PickleWriter& out, std::string_view type, std::string_view module = kMetadataModule) {
  return out.shared_global(module, type).instantiate().mark();
}

void end_object(PickleWriter& out) { out.end_dict().set_state(); }

void size_field(PickleWriter& out, std::string_view field, const Dims& dims) {
  out.shared_text(field).shared_global("torch", "Size").mark().integers(dims).end_tuple().call();
}

void write_description(PickleWriter& out, const Entry& entry) {
  if (entry.is_value()) {
    end_object(begin_object(out, "BytesStorageMetadata"));
    return;
  }
  begin_object(out, "TensorStorageMetadata").shared_text("properties");
  // The state is (dtype, layout, requires_grad, memory format, pinned).
  begin_object(out, "TensorProperties").shared_global("torch", entry.dtype).shared_global("torch", "strided").no();
  out.shared_global(kMetadataModule, "_MEM_FORMAT_ENCODING").integers({0}).call().no().end_tuple().set_state();
  size_field(out, "size", entry.shape);
  out.shared_text("chunks").mark();
  for (const Chunk& chunk : entry.chunks) {
    size_field(begin_object(out, "ChunkStorageMetadata"), "offsets", chunk.box.offset);
    size_field(out, "sizes", chunk.box.size);
    end_object(out);
  }
  end_object(out.end_list());
}

void write_path(PickleWriter& out, const Entry& entry) {
  out.mark();
  for (const Key key : keys_of(entry))
    key.is_index ? out.integer(parse_count(key.text).value_or(0)) : out.text(key.text);
  out.end_tuple();
}

void write_locations(PickleWriter& out, const std::string& name, const Entry& entry,
                     const std::vector<std::string>& file_names) {
  const Margins margins = item_margins(entry);
  for (const Chunk& chunk : entry.chunks) {
    begin_object(out, "MetadataIndex").shared_text("fqn").text(name);
    if (!entry.is_value()) size_field(out, "offset", chunk.box.offset);
    end_object(out);
    begin_object(out, "_StorageInfo", "torch.distributed.checkpoint.filesystem");
    out.shared_text("relative_path").shared_text(file_names.at(chunk.file));
    out.shared_text("offset").integer(static_cast<int64_t>(chunk.offset - margins.before));
    out.shared_text("length").integer(static_cast<int64_t>(margins.before + entry.bytes_of(chunk.box) + margins.after));
    end_object(out);
  }
}

}  // namespace

std::string dcp_metadata(const std::vector<NamedFiles>& parts) {
  const auto for_each_entry = [&](const auto& write) {
    for (const NamedFiles& part : parts) {
      for (const Entry& entry : part.catalog->entries()) write(entry, part.catalog->holder(entry), part);
    }
  };
  PickleWriter out;
  begin_object(out, "Metadata").text("version").text("1.0.0").text("state_dict_metadata").mark();
  for_each_entry([&](const Entry& entry, const Entry& holder, const NamedFiles&) {
    write_description(out.text(entry.name), holder);
  });
  out.end_dict().text("planner_data").mark();
  for_each_entry([&](const Entry& entry, const Entry&, const NamedFiles&) { write_path(out.text(entry.name), entry); });
  out.end_dict().text("storage_data").mark();
  for_each_entry([&](const Entry& entry, const Entry& holder, const NamedFiles& part) {
    write_locations(out, entry.name, holder, part.file_names);
  });
  end_object(out.end_dict());
  return out.finish();
}

}  // namespace stillframe
