// hub_driver MODEL REVISION DOWNLOAD_DIR all|configs: prints the model's folder, or the error.
#include <cstdio>
#include <string_view>

#include "base/error.h"
#include "checkpoint/hub.h"

int main(int count, char** arguments) {
  if (count != 5) return 2;
  try {
    const sluice::HubOptions options{
        .revision = arguments[2], .download_dir = arguments[3], .weights = std::string_view(arguments[4]) == "all"};
    std::puts(sluice::locate_model(arguments[1], options).c_str());
  } catch (const sluice::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
