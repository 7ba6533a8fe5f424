// vae_driver FOLDER BACKEND REQUEST: runs the part of an autoencoder that the JSON request names, from the floats on
// standard input to bytes or floats on standard output. Each report is a line on standard error.
#include <cstring>
#include <iostream>
#include <sstream>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "base/error.h"
#include "base/json.h"
#include "diffusion/vae/vae.h"

namespace sluice::diffusion::vae {
namespace {

std::unique_ptr<Backend> backend_named(std::string_view name) {
  if (name == "reference") return reference::make_backend();
  return name == "cuda" ? cuda::make_backend() : cpu::make_backend({.threads = 2});
}

std::vector<float> read_floats() {
  std::ostringstream text;
  text << std::cin.rdbuf();
  std::vector<float> floats(text.view().size() / sizeof(float));
  std::memcpy(floats.data(), text.view().data(), floats.size() * sizeof(float));
  return floats;
}

template <typename T>
void write(const std::vector<T>& values) {
  std::cout.write(reinterpret_cast<const char*>(values.data()), std::ssize(values) * sizeof(T));
}

void answer(const char* folder, const Backend& backend, const Json& request) {
  const ModelFiles files(folder);
  const Config config = files.config("config.json", to_text(request.value("overrides", Json::object())));
  const auto checkpoint = open_checkpoint(files, config, {.dummy = request.value("dummy", false)});
  const Runner runner{backend, resolve_precision(backend.hardware().device, {})};
  const auto report = [&](int done, int total) {
    std::cerr << done << " of " << total << '\n';
    if (done == request.value("cancel_at", -1)) fail("cancelled");
  };
  const std::vector<float> input = read_floats();
  if (request.at("part") == "audio") return write(AudioDecoder(*checkpoint, config).decode(runner, input));
  const int height = request.at("height"), width = request.at("width");
  if (request.at("part") == "video") {
    return VideoDecoder(*checkpoint, config)
        .decode(
            runner, {request.at("frames"), height, width, input},
            [](const image::Bitmap& frame) { write(frame.bytes); }, report);
  }
  image::Bitmap frame{width, height};  // the noise follows it
  std::copy_n(input.begin(), frame.bytes.size(), frame.bytes.begin());
  write(FrameEncoder(*checkpoint, config, width)
            .encode(runner, frame, std::span(input).subspan(frame.bytes.size()))
            .values);
}

}  // namespace
}  // namespace sluice::diffusion::vae

int main(int argc, char** argv) try {
  namespace vae = sluice::diffusion::vae;
  if (argc != 4) return 2;
  std::ios::sync_with_stdio(false);
  vae::answer(argv[1], *vae::backend_named(argv[2]), sluice::parse_json(argv[3], "the request"));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 1;
}
