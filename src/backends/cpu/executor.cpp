#include "backends/cpu/executor.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "backends/cpu/workshop.h"
#include "base/error.h"

namespace sluice::cpu {
namespace {

class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(std::unique_ptr<Planner> planner) : workshop_(std::move(planner)) {
    seconds_.reserve(planner_.stages().size());
    leader_ = std::thread([this] { lead(); });
  }

  ~CpuExecutor() override {
    stopping_ = true;
    submitted_.raise();
    masks_supplied_.raise();
    leader_.join();
  }

  void submit(const Step& step) override {
    if (submitted_.value() - collected_ >= kStepsInFlight) fail("more than {} steps are in flight", kStepsInFlight);
    Queued& queued = queue_[submitted_.value() % kStepsInFlight];
    queued.step = step;
    queued.tokens = blank_results(step);
    int64_t vectors = 0;
    for (const Step::Pool& pool : step.pools) vectors += pool.each ? pool.rows : 1;
    queued.vectors.assign(vectors * planner_.program.pooled_width(), 0);
    submitted_.raise();
  }

  void submit_in_parts(const Step& step) override {
    in_parts_ = true;
    submit(step);
  }

  bool run_part() override {
    const uint32_t seen = parts_.value();
    if (completed_.value() != collected_) return false;
    parts_.sleep_past(seen);
    return true;
  }

  std::vector<Token> await_drafts() override {
    masks_wanted_.sleep_past(masks_supplied_.value());
    return frame_.batcher.decode_tokens();
  }

  void supply_masks(std::span<const uint32_t> masks) override {
    masks_wanted_.sleep_past(masks_supplied_.value());
    frame_.batcher.set_masks(masks);
    masks_supplied_.raise();
  }

  std::vector<ScoredToken> collect() override {
    if (submitted_.value() == collected_) fail("no step is in flight");
    completed_.sleep_past(collected_);
    Queued& queued = queue_[collected_++ % kStepsInFlight];
    queued.step.features.clear();
    return std::move(queued.tokens);
  }

  std::vector<float> take_vectors() override { return std::move(queue_[(collected_ - 1) % kStepsInFlight].vectors); }

  const Plan& last_plan() const override { return last_plan_ = planner_.describe(frame_.batcher.batch().shape); }
  std::vector<double> last_launch_seconds() override { return seconds_; }

  std::vector<float> read(Value kept) override {
    const ValueInfo& info = planner_.program.info(kept);
    if (!info.kept) fail("value {} is not kept", kept.id);
    return {frame_[kept], frame_[kept] + int64_t{frame_.row_count()} * info.width};
  }

 private:
  struct Queued {
    Step step;
    std::vector<ScoredToken> tokens;
    std::vector<float> vectors;
  };

  void lead() {
    flush_subnormals();
    for (uint32_t done = 0;; ++done) {
      submitted_.wait_past(done);
      if (stopping_) return;
      run(queue_[done % kStepsInFlight]);
      completed_.raise();
      if (in_parts_) parts_.raise();
    }
  }

  // A task takes the same stretch of every copy, which keeps them in order.
  void copy(const std::vector<Step::Copy>& copies, const Cache& cache) {
    constexpr int64_t kStretchBytes = 256 << 10;
    if (copies.empty()) return;
    frame_.team.run(static_cast<int>(ceil_div(cache.stride, kStretchBytes)), [&](int task, std::byte* /*scratch*/) {
      const CachePart stretch{task * kStretchBytes};
      const int64_t bytes = std::min(kStretchBytes, cache.stride - stretch.offset);
      for (const Step::Copy& copy : copies)
        std::copy_n(cache.at(copy.from, stretch), bytes, cache.at(copy.to, stretch));
    });
  }

  void run(Queued& queued) {
    const Step& step = queued.step;
    copy(step.state_copies, frame_.states);
    copy(step.page_copies, frame_.pages);
    copy(step.window_page_copies, frame_.window_pages);
    frame_.vectors = &queued.vectors;
    seconds_.clear();
    frame_.batcher.begin(step, queued.tokens, [this](Batch& pass) { run(Phase::draft, pass); });
    Batch& batch = frame_.batcher.batch();
    const uint32_t masked_steps = masks_wanted_.value();
    if (batch.masks > 0) masks_wanted_.raise();
    run(Phase::model, batch);
    if (batch.masks > 0) masks_supplied_.wait_past(masked_steps);
    run(Phase::sampling, batch);
    if (stopping_) return;

    frame_.batcher.accept();
    if (const std::optional<CachePart> part = planner_.accepted_drafts_if_used()) {
      for (const Batch::Sequence& sequence : batch.sequences) {
        *reinterpret_cast<int*>(frame_.states.at(sequence.slot, *part)) =
            sequence.kept + sequence.drafts - sequence.rows;
      }
    }
    run(Phase::upkeep, batch);
  }

  void run(Phase phase, Batch& batch) {
    frame_.batch = &batch;
    frame_.rows = batch.rows;
    frame_.sequences = batch.sequences;
    auto last = std::chrono::steady_clock::now();
    for (const Stage& stage : planner_.stages()) {
      if (stopping_) return;
      if (!stage.runs_in(phase, frame_.readout_count())) continue;
      if (stage.next_products != nullptr) frame_.team.lookahead().expect(*stage.next_products);
      stage.run(frame_);
      if (in_parts_) parts_.raise();
      const auto now = std::chrono::steady_clock::now();
      seconds_.push_back(std::chrono::duration<double>(now - std::exchange(last, now)).count());
    }
  }

  Signal submitted_, completed_, parts_;
  Signal masks_wanted_, masks_supplied_;  // count the steps with masks
  Workshop workshop_;
  const Planner& planner_ = *workshop_.planner;
  Frame& frame_ = workshop_.frame;
  std::vector<double> seconds_;
  std::array<Queued, kStepsInFlight> queue_;
  uint32_t collected_ = 0;
  std::atomic<bool> stopping_ = false, in_parts_ = false;
  mutable Plan last_plan_;  // described on request, so that steps allocate nothing for it
  std::thread leader_;
};

}  // namespace

std::unique_ptr<Executor> make_executor(std::unique_ptr<Planner> planner) {
  return std::make_unique<CpuExecutor>(std::move(planner));
}

}  // namespace sluice::cpu
