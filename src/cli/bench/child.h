#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace sluice::cli::bench {

// This program again, with other arguments. It ends with this object, or with this process.
class Child {
 public:
  explicit Child(std::vector<std::string> arguments);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  bool running();

 private:
  pid_t pid_ = 0;  // 0 once it has been reaped
};

}  // namespace sluice::cli::bench
