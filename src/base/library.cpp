#include "base/library.h"

#include <dlfcn.h>

#include <utility>

#include "base/error.h"

namespace sluice {

Library::Library(const char* file, std::string remedy, bool global)
    : handle_(dlopen(file, RTLD_NOW | (global ? RTLD_GLOBAL : RTLD_LOCAL))), remedy_(std::move(remedy)) {
  if (handle_ == nullptr) refuse();
}

Library::Symbol Library::operator[](const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) refuse();
  return {address};
}

void Library::refuse() const { fail("{} ({})", remedy_, dlerror()); }

}  // namespace sluice
