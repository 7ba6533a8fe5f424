// families_driver MODEL BACKEND: runs the sequences of a JSON request on standard input in one step, and prints the log
// probabilities of their tokens, or their vectors. A request with "attempts" only loads and plans the model, under each
// of those overrides.
#include <iostream>
#include <iterator>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/reference/backend.h"
#include "base/error.h"
#include "base/json.h"
#include "models/model.h"

namespace sluice {
namespace {

std::unique_ptr<Backend> backend_named(std::string_view name) {
  if (name == "reference") return reference::make_backend();
  if (name == "cuda_plans") return cuda::make_planning_backend();
  return name == "cuda" ? cuda::make_backend() : cpu::make_backend({.threads = 1});
}

Step::Features encode(const Tower& tower, const Backend& backend, const Precision& precision, const Json& image) {
  const auto rgb = image.at("rgb").get<std::vector<uint8_t>>();
  const int height = image.at("height"), width = image.at("width");
  const int tokens = height / tower.token_side() * (width / tower.token_side());
  const auto blocks = backend.load(tower.blocks, precision, tower.blocks_capacity(tokens));
  const auto merger = backend.load(tower.merger, precision, tower.merger_capacity(tokens));
  const auto values = std::make_shared<std::vector<float>>(tower.encode(*blocks, *merger, {height, width, rgb}));
  return {image.at("row"), tokens, {values, values->data()}};
}

void add_sequence(Step& step, const std::optional<Pooling>& pooling, const std::vector<Token>& tokens) {
  const int slot = static_cast<int>(step.sequences.size()), rows = static_cast<int>(tokens.size());
  step.admissions.push_back({.slot = slot});
  step.sequences.push_back({.slot = slot, .rows = rows});
  step.tokens.insert(step.tokens.end(), tokens.begin(), tokens.end());
  for (int index = 0; index < ceil_div(rows, kPageTokens); ++index) {
    step.pages.push_back({slot, index, static_cast<int>(step.pages.size())});
  }
  if (pooling) {
    using enum Pooling::Rows;
    step.pools.push_back({slot, pooling->rows == last ? rows - 1 : 0, pooling->rows == mean ? rows : 1});
  }
  for (int row = 0; !pooling && row + 1 < rows; ++row) step.readouts.push_back({slot, row, tokens[row + 1], 0});
}

// An Error's text for each, or null.
Json attempt(const char* folder, const Backend& backend, const Json& attempts) {
  Json errors;
  for (const Json& overrides : attempts) {
    std::cerr << to_text(overrides) << '\n';
    try {
      const Model model = load_model(folder, LoadFormat::dummy, to_text(overrides), {}, {}, {.images = true});
      const Precision precision = resolve_precision(backend.hardware().device, {});
      backend.plan(model.program, precision, {.decode_rows = 1, .prefill_rows = 70, .readouts = model.pooling ? 0 : 1});
      if (model.tower) backend.plan(model.tower->blocks, precision, {.prefill_rows = 64});
      if (model.tower) backend.plan(model.tower->merger, precision, {.prefill_rows = 16});
      errors.push_back(nullptr);
    } catch (const Error& error) {
      errors.push_back(error.what());
    }
  }
  return errors;
}

Json answer(const char* folder, const Backend& backend, const Json& request) {
  if (request.contains("attempts")) return attempt(folder, backend, request["attempts"]);
  const Purpose purpose{.images = request.contains("images"), .context = request.value("context", 0)};
  const Model model = load_model(folder, LoadFormat::safetensors, request.value("overrides", ""), {}, {}, purpose);
  const Precision precision = resolve_precision(backend.hardware().device, {});
  Step step{.shifts = request.value("shifts", std::vector<Step::Shift>()),
            .types = request.value("types", std::vector<uint8_t>())};
  for (const Json& tokens : request.at("sequences")) add_sequence(step, model.pooling, tokens);
  for (const Json& image : request.value("images", Json::array())) {
    step.features.push_back(encode(model.tower.value(), backend, precision, image));
  }
  if (model.program.window() > 0) step.window_pages = step.pages;

  const int rows = static_cast<int>(step.tokens.size()), pages = static_cast<int>(step.pages.size());
  const auto executor = backend.load(model.program, precision,
                                     {.slots = static_cast<int>(step.sequences.size()),
                                      .pages = pages,
                                      .context = rows,
                                      .rows = rows,
                                      .readouts = rows,
                                      .window_pages = pages});
  executor->submit(step);
  Json reply{{"max_positions", model.max_positions}};
  if (model.tower) reply["image_token"] = model.tower->image_token;
  for (const ScoredToken& scored : executor->collect()) reply["logprobs"].push_back(scored.logprob);
  if (!model.pooling) return reply;
  const std::vector<float> vectors = executor->take_vectors();
  const int width = model.program.pooled_width();
  for (auto first = vectors.begin(); first != vectors.end(); first += width) {
    reply["vectors"].push_back(model.pooling->project({first, first + width}));
  }
  reply["normalised"] = model.pooling->normalised;
  reply["labels"] = model.pooling->labels;
  reply["raw_scores"] = model.pooling->raw_scores;
  return reply;
}

}  // namespace
}  // namespace sluice

int main(int argc, char** argv) try {
  if (argc != 3) return 2;
  const sluice::Json request = sluice::parse_json(std::string(std::istreambuf_iterator(std::cin), {}), "the request");
  std::cout << sluice::to_text(sluice::answer(argv[1], *sluice::backend_named(argv[2]), request));
  return 0;
} catch (const sluice::Error& error) {
  std::cerr << error.what();
  return 1;
}
