// The input is a template.
#include "base/json.h"
#include "target.h"
#include "text/jinja/template.h"

void sluice::fuzz::run(std::string_view input) {
  static const Json variables = parse_json(R"({"add_generation_prompt": true, "tools": null, "n": -3, "x": 2.5,
      "messages": [{"role": "user", "content": " Hé <b>\n"}, {"role": "assistant", "content": [1, {"a": []}]}]})",
                                           "");
  jinja::Template(input).render(variables);
}
