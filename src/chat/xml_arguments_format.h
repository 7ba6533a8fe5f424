#pragma once

#include "base/json_fwd.h"

namespace sluice::chat {

// The <parameter> tags from which the XML call parser makes an object that is valid under `schema`, which comes from
// grammar::enforceable_schema.
Json xml_arguments_format(const Json& schema);

// Those of a tool whose schema is not enforced.
Json any_xml_arguments();

}  // namespace sluice::chat
