#include "ops/harness/stories.h"

#include <algorithm>

#include "backends/reference/backend.h"

namespace sluice::test {
namespace {

constexpr int kChunkRows = 300;

Script::Chunk decode_chunk(Random& random, int slot, int position, const Story& story, const Drafting& drafting) {
  Script::Chunk chunk{.slot = slot, .drafts = drafting.fixed ? drafting.most : random.below(drafting.most + 1)};
  if (drafting.drafter && position > 0) chunk.drafted = std::max(chunk.drafts - random.below(5) / 4, 0);
  if (drafting.foresees) {
    chunk.right = chunk.drafted = chunk.drafts;
    return chunk;
  }
  if (random.below(drafting.drafter ? 2 : 8) == 0) {
    chunk.astray = random.below(2) == 0;
    chunk.guessed = chunk.astray ? chunk.drafts : 0;
  } else {
    chunk.guessed = random.below(3) == 0 ? random.below(chunk.drafts + 1) : chunk.drafts;
    chunk.right = random.below(3) == 0 ? chunk.guessed : random.below(chunk.guessed + 1);
  }
  // Past its guess and the drafter's, a draft repeats the token before, as the story may.
  if (chunk.right == (chunk.astray ? 0 : chunk.guessed) && chunk.right >= chunk.drafted) {
    while (chunk.right < chunk.drafts && story.text[position + chunk.right + 1] == story.text[position + chunk.right]) {
      ++chunk.right;
    }
  }
  return chunk;
}

}  // namespace

Story dictated(Random& random, int prompt_size, int samples, Token low, Token high) {
  constexpr float kForce = 1000;
  Story story{.text = {low + random.below(high - low)}, .prompt_size = prompt_size};
  story.admission.sampling = {.temperature = 0, .seed = static_cast<uint64_t>(random.below(1 << 30))};
  for (int position = 1; position < prompt_size + samples; ++position) {
    const Token token = low + (story.text.back() - low + 1 + random.below(high - low - 1)) % (high - low);
    story.text.push_back(token);
    if (position < prompt_size) continue;
    story.admission.biases.push_back({token, kForce, position + 1});
    story.admission.biases.push_back({token, -kForce, position});
  }
  return story;
}

Story decoded(const Program& program, Story story, int samples) {
  story.prompt_size = static_cast<int>(story.text.size());
  const int context = story.prompt_size + samples;
  const int pages = ceil_div(context, kPageTokens);
  const auto executor = reference::make_backend()->load(
      program, {}, {.slots = 1, .pages = pages, .context = context, .rows = context, .readouts = 1});
  Step step{.admissions = {story.admission}, .tokens = story.text};
  if (story.admission.sampling.penalises()) step.admissions.front().prompt = story.text;
  for (int page = 0; page < pages; ++page) step.pages.push_back({0, page, page});
  for (int length = story.prompt_size; length < context; ++length) {
    const int rows = static_cast<int>(step.tokens.size());
    step.sequences = {{.position = length - rows, .rows = rows}};
    step.readouts = {{.row = rows - 1, .masked = story.masked}};
    executor->submit(step);
    if (story.masked) executor->supply_masks(story.mask(length, program.vocab_size()));
    story.text.push_back(executor->collect().front().token);
    step = {.tokens = {story.text.back()}};
  }
  return story;
}

void tell(Script& script, const std::vector<Story>& stories, const Drafting& drafting) {
  Random random(3);
  std::vector<const Story*> told;
  for (const Story& story : stories) {
    script.admit(static_cast<int>(told.size()), story);
    told.push_back(&story);
  }
  const int slots = static_cast<int>(told.size());
  for (int step = 0; step < drafting.steps; ++step) {
    if (drafting.forks && step > 0) {
      const int from = random.below(slots - 2);
      const int to = slots - 1 - step % 2;
      step % 3 == 0 ? script.spill(from, to) : script.snapshot(from, to);
      told[to] = told[from];
    }
    std::vector<Script::Chunk> chunks;
    for (int i = 0; i < slots; ++i) {
      const int slot = (i + step) % slots;
      const int left = told[slot]->prompt_size - script.length(slot);
      chunks.push_back(left > 1 ? Script::Chunk{slot, std::min(left, kChunkRows)}
                                : decode_chunk(random, slot, script.length(slot), *told[slot], drafting));
    }
    script.step(chunks);
  }
}

}  // namespace sluice::test
