#pragma once

#include <string>

namespace sluice {

// A shared library that is optional at run time. It is never unloaded.
class Library {
 public:
  // Converts to a pointer to any function or object.
  struct Symbol {
    void* address = nullptr;

    template <typename T>
    operator T*() const {
      return reinterpret_cast<T*>(address);
    }
  };

  // Fails with `remedy` if the library cannot be loaded. `global` lets its plug-ins see its symbols.
  Library(const char* file, std::string remedy, bool global = false);

  Symbol operator[](const char* name) const;

 private:
  [[noreturn]] void refuse() const;

  void* handle_;
  std::string remedy_;
};

}  // namespace sluice
