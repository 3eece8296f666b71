#pragma once

#include "cli/terminal.hpp"
#include "storage/pickle_reader.hpp"
#include "storage/pickle_writer.hpp"

/// Saved Python values, for readers that are not Python.
namespace stillframe {

/// What JSON has no form for becomes a description in angle brackets.
Json value_as_json(const Pickled& value);
/// A line's worth of that.
std::string summarise_value(const Pickled& value);
bool holds_non_finite(const Pickled& value);
/// Writes the value as `torch.load(weights_only=True)` reads it. Throws, naming it, if that cannot be done.
void repickle(const Pickled& value, const std::string& name, PickleWriter& out);

}  // namespace stillframe
