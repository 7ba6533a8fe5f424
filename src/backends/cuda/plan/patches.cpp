#include "backends/cuda/plan/patches.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace sluice::cuda {
namespace {

template <typename T>
void patch(std::vector<Patch>& patches, T* address, const T& value) {
  static_assert(sizeof(T) % 4 == 0);
  for (size_t i = 0; i < sizeof(T) / 4; ++i) {
    patches.push_back({reinterpret_cast<uint32_t*>(address) + i,
                       load_unaligned<uint32_t>(reinterpret_cast<const std::byte*>(&value) + 4 * i)});
  }
}

void admit(const Layout& layout, const Step::Admission& admission, std::vector<Patch>& patches) {
  const int64_t slot = admission.slot;
  std::vector<LogitBias> biases = admission.biases;
  std::ranges::sort(biases, {}, &LogitBias::token);
  SlotSampling sampling{admission.sampling, static_cast<int>(biases.size()), adjusts_logits(admission),
                        std::min(static_cast<int>(admission.stops.size()), kMaxStops)};
  std::copy_n(admission.stops.begin(), sampling.stop_count, sampling.stops);
  patch(patches, layout.sampling + slot, sampling);
  patch(patches, &layout.cursors[slot].position, admission.position);

  std::unordered_map<Token, uint32_t> records;
  for (uint32_t i = 0; i < biases.size(); ++i) {
    patch(patches, layout.biases + slot * kMaxLogitBiases + i, biases[i]);
    records.try_emplace(biases[i].token, (i + 1) << TokenRecord::kBiasShift);
  }
  for (const Token token : admission.prompt) records[token] |= TokenRecord::kInPrompt;
  for (const Token token : admission.output) ++records[token];
  for (const auto& [token, record] : records)
    patch(patches, layout.token_records + slot * layout.program.vocab_size() + token, record);
}

}  // namespace

bool adjusts_logits(const Step::Admission& admission) {
  return admission.sampling.penalises() || !admission.biases.empty();
}

void add_patches(const Layout& layout, const Step& step, std::vector<Patch>& patches) {
  std::unordered_set<int> admitted;  // patches are applied in no order, so only a slot's last admission is
  for (auto admission = step.admissions.rbegin(); admission != step.admissions.rend(); ++admission) {
    if (admitted.insert(admission->slot).second) admit(layout, *admission, patches);
  }
  const auto assign = [&](int* tables, const std::vector<Step::PageAssignment>& pages) {
    for (const Step::PageAssignment& page : pages)
      patch(patches, tables + int64_t{page.slot} * layout.pages_per_slot + page.index, page.page);
  };
  assign(layout.page_tables, step.pages);
  if (layout.window_page_tables != nullptr) assign(layout.window_page_tables, step.window_pages);
}

}  // namespace sluice::cuda
