#pragma once

#include "core/history.hpp"
#include "storage/store.hpp"

/// Where a save's files wait for their commit. With a cheap rename that is the save's pending folder.
/// Without one they go straight to their final place, and the pending folder only points there.
namespace stillframe {

constexpr std::string_view kReceiptSuffix = ".receipt";

std::string pending_folder(const std::string& save_id);
std::string receipt_name(size_t rank);
std::string target_folder(const SaveInfo& save);
std::string data_folder(const Store& store, const SaveInfo& save);

/// Notes that the save's files in `folder` are to go unless a manifest there claims them.
void point_at(Store& store, const std::string& save_id, const std::string& folder);
/// The folder that a name in a pending folder points at, if it is such a pointer.
std::optional<std::string> pointed_at(const std::string& name);

/// These throw an Error that says what is wrong with a name that a user chose.
void check_checkpoint_name(const std::string& name);
void check_attachment_name(const std::string& name);

}  // namespace stillframe
