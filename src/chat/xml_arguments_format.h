#pragma once

#include "base/json_fwd.h"
#include "chat/reply_format.h"

namespace sluice::chat {

// The tags from which the XML call parser makes an object that is valid under `schema`, which comes from
// grammar::enforceable_schema.
Json xml_arguments_format(const CallSyntax& syntax, const Json& schema);

// Those of a tool whose schema is not enforced.
Json any_xml_arguments(const CallSyntax& syntax);

}  // namespace sluice::chat
