#include "storage/staging.hpp"

#include "core/error.hpp"
#include "storage/index.hpp"
#include "storage/run_folder.hpp"

namespace stillframe {
namespace {

constexpr std::string_view kPointerPrefix = ".into-";
constexpr size_t kMaxNameBytes = 200;

void check_name(const std::string& name, std::string_view what, bool reserved) {
  if (!is_plain_name(name) || name.size() > kMaxNameBytes || name.starts_with('.'))
    throw Error("'", name, "' cannot name ", what, ": a name has 1 to 200 bytes, no slash, and no dot at its start");
  if (reserved) throw Error("'", name, "' cannot name ", what, ": stillframe uses such names itself");
}

}  // namespace

std::string pending_folder(const std::string& save_id) { return join(kPendingFolder, save_id); }

std::string receipt_name(size_t rank) { return concat("rank", rank, kReceiptSuffix); }

std::string target_folder(const SaveInfo& save) { return save.in_history() ? step_folder(save.step) : save.name; }

std::string data_folder(const Store& store, const SaveInfo& save) {
  return store.renames() ? pending_folder(save.id()) : target_folder(save);
}

void point_at(Store& store, const std::string& save_id, const std::string& folder) {
  const std::string pointer = join(pending_folder(save_id), concat(kPointerPrefix, folder));
  // Thousands of writes to one key would be throttled.
  if (!store.status(pointer)) store.create_marker(pointer);
}

std::optional<std::string> pointed_at(const std::string& name) {
  return name.starts_with(kPointerPrefix) ? std::optional(name.substr(kPointerPrefix.size())) : std::nullopt;
}

void check_checkpoint_name(const std::string& name) {
  check_name(name, "a checkpoint", name == "logs" || step_of(name) || is_set_aside(name));
}

void check_attachment_name(const std::string& name) {
  check_name(name, "a file of a checkpoint",
             name == kManifestName || name.ends_with(".index") || name.ends_with(".distcp") ||
                 name.ends_with(kReceiptSuffix) || name.ends_with(".partial"));
}

}  // namespace stillframe
