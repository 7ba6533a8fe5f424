#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/json_fwd.h"

namespace sluice::jinja {

// A Jinja template in the environment that transformers gives chat templates. Safe to share between threads.
class Template {
 public:
  // Throws Error, with the line, on bad syntax.
  explicit Template(std::string_view source);
  Template(Template&&) noexcept;
  ~Template();

  // `variables` is an object. Throws Error on raise_exception, on a fault, and past a budget of steps, depth or size.
  std::string render(const Json& variables) const;

 private:
  struct Impl;
  std::unique_ptr<const Impl> impl_;
};

}  // namespace sluice::jinja
