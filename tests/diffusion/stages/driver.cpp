// diffusion_driver FOLDER BACKEND: runs the "stage" of a JSON request on standard input, and writes its results to
// standard output as float32.
#include <iostream>
#include <iterator>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "base/file.h"
#include "base/json.h"
#include "diffusion/repertoire.h"
#include "diffusion/text_encoder.h"
#include "diffusion/transformer.h"
#include "image/decode.h"

namespace sluice::diffusion {
namespace {

template <typename Number>
void write(const std::vector<Number>& numbers) {
  const std::vector<float> floats(numbers.begin(), numbers.end());
  std::cout.write(reinterpret_cast<const char*>(floats.data()), std::ssize(floats) * 4);
}

std::vector<float> read_floats(const std::string& file) {
  const MappedFile mapped(file);
  const auto* first = reinterpret_cast<const float*>(mapped.bytes().data());
  return {first, first + mapped.bytes().size() / sizeof(float)};
}

struct Printer final : Sink {
  void sound(std::span<const float> samples) override { write(std::vector(samples.begin(), samples.end())); }
  void frame(const image::Bitmap& frame) override { write(frame.bytes); }
};

Request request_of(const Json& json) {
  Request request{.prompt = json.value("prompt", ""), .seed = json.value("seed", uint64_t{0})};
  for (const auto& [key, frame] : {std::pair{"image", &request.first_frame}, {"last_image", &request.last_frame}}) {
    if (!json.contains(key)) continue;
    const MappedFile file(json[key].get<std::string>());
    *frame = image::decode({reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()});
  }
  for (const auto& [key, count] : {std::pair{"width", &request.width},
                                   {"height", &request.height},
                                   {"num_frames", &request.frames},
                                   {"num_inference_steps", &request.steps}}) {
    if (json.contains(key)) *count = json[key].get<int>();
  }
  return request;
}

// From diffusers' own prompt and latents, in the files that the request names.
std::vector<float> velocities(const Json& json, const Transformer& transformer, const Runner& runner, const Job& job) {
  std::vector<RowType> types;
  for (const int tag : json.at("tags")) types.push_back(tag == 1 ? RowType::text : RowType::video);
  const Packing packing(types, job.anchors, job.extent);
  const auto latents = std::make_shared<std::vector<float>>(read_floats(json.at("latents")));
  Step step = Transformer::step_for(packing, Latents(transformer.patch(), job.extent, {}, Noise(0)));
  step.features.front().values = {latents, latents->data()};
  step.conditions = transformer.modulation().for_steps(runner, job.times()).at(json.at("step"));
  return runner.run(transformer.program_for(runner, read_floats(json.at("encoded"))), step);
}

void run(const char* folder, const Backend& backend, const Json& json) {
  const std::string stage = json.at("stage");
  const Request request = request_of(json);
  const Runner runner{backend, resolve_precision(backend.hardware().device, {})};
  const PipelineOptions options{.transformer = json.value("transformer", ""),
                                .text_encoder = json.value("text_encoder", "")};
  if (stage == "noise") {
    Noise noise(request.seed);
    for (const int count : json.at("counts")) write(noise.draw(count));
    return;
  }
  if (stage == "pipeline") {
    Printer printer;
    return open_pipeline(folder, backend, runner.precision, options)->generate(request, printer, {}, {});
  }
  const Release release(folder, options);
  const Transformer transformer(release);
  const Job job = Repertoire(release, transformer.patch()).resolve(request);
  const std::vector<image::Bitmap> keyframes = keyframes_of(request, job.clip);
  if (stage == "keyframes") {
    for (const image::Bitmap& frame : keyframes) write(frame.bytes);
  } else if (stage == "schedules") {
    for (const Schedule& schedule : {job.video, job.audio}) {
      for (int i = 0; i < schedule.steps(); ++i) write(std::vector{schedule.time(i), schedule.stride(i)});
    }
  } else if (stage == "encoder") {
    const TextEncoder encoder(release);
    write(encoder.encode(runner, encoder.tokenise(request.prompt), keyframes).rows);
  } else {
    write(velocities(json, transformer, runner, job));
  }
}

std::unique_ptr<Backend> backend_named(std::string_view name) {
  if (name == "reference") return reference::make_backend();
  return name == "cuda" ? cuda::make_backend() : cpu::make_backend({.threads = 1});
}

}  // namespace
}  // namespace sluice::diffusion

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  const sluice::Json request = sluice::parse_json(std::string(std::istreambuf_iterator(std::cin), {}), "the request");
  sluice::diffusion::run(argv[1], *sluice::diffusion::backend_named(argv[2]), request);
  return 0;
} catch (const sluice::Error& error) {
  std::cerr << error.what();
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what();
  return 2;
}
