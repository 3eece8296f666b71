#pragma once

#include <cstdint>
#include <filesystem>

namespace stillframe {

/// What this process could allocate before the kernel starts killing: the least of what the machine
/// and each of its control groups have left.
uint64_t available_memory(const std::filesystem::path& root = "/");

}  // namespace stillframe
