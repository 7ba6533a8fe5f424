// hub_driver MODEL REVISION DOWNLOAD_DIR all|configs [PART...]: prints the model's folder, or the error.
// A part that ends in ? is wanted without its weights.
#include <cstdio>
#include <span>
#include <string_view>

#include "base/error.h"
#include "checkpoint/hub.h"

int main(int count, char** arguments) {
  if (count < 5) return 2;
  try {
    sluice::HubOptions options{
        .revision = arguments[2], .download_dir = arguments[3], .weights = std::string_view(arguments[4]) == "all"};
    for (const std::string_view part : std::span(arguments + 5, arguments + count))
      options.parts.push_back({std::string(part.substr(0, part.find('?'))), !part.ends_with('?')});
    std::puts(sluice::locate_model(arguments[1], options).c_str());
  } catch (const sluice::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
