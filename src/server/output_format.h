#pragma once

#include <optional>

#include "chat/generation_options.h"
#include "server/field.h"

namespace sluice::server {

// The shape that a request asks of its answer, in the words of any dialect. It may ask for one at most.
std::optional<chat::OutputFormat> read_output_format(const Field& body);

}  // namespace sluice::server
