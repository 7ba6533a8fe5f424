#include <algorithm>
#include <array>
#include <map>

#include "backends/cuda/device/device.h"
#include "backends/cuda/device/handles.h"
#include "backends/cuda/device/upload.h"
#include "backends/cuda/plan/copies.h"
#include "backends/cuda/plan/gemm_tiling.h"
#include "backends/cuda/plan/patches.h"
#include "runtime/traffic.h"

namespace sluice::cuda {

namespace {

// A step in flight talks to the device through pinned memory of its own.
struct Mailbox {
  PinnedArray<std::byte> inbox;
  PinnedArray<ReadoutResult> outbox;
  PinnedArray<Patch> patches;
  size_t patch_capacity = 0;
  Event done = make_event();
  std::vector<int> top_logprobs;  // of each readout
};

// Decode steps replay a graph. Prefill steps are long enough to hide their launches, and vary too much for graphs.
struct Runnable {
  Schedule schedule;
  std::array<Graph, kStepsInFlight> graphs;
};

class CudaExecutor : public Executor {
 public:
  CudaExecutor(const Gpu& gpu, const Program& program, const Precision& precision, const Capacity& capacity)
      : memory_(allocate_device<std::byte>(Layout(gpu, program, precision, capacity, nullptr).memory.size())),
        layout_(gpu, program, precision, capacity, memory_.get()),
        stamps_(allocate_device<uint64_t>(layout_.schedule(layout_.largest).kernels.size() + 1)),
        folded_(capacity.slots) {
    check(cudaMemset(memory_.get(), 0, layout_.memory.size()), "clearing GPU memory");
    const std::span arrays(layout_.memory.cache_arrays());
    check(cudaMemcpy(cache_arrays_.get(), arrays.data(), arrays.size_bytes(), cudaMemcpyHostToDevice),
          "listing the caches");
    check(cudaMemset(layout_.split_sums, kNoSum & 0xFF, split_sum_bytes(gpu)), "clearing GPU memory");
    upload_weights(layout_.memory);
    for (Mailbox& mailbox : mailboxes_) {
      mailbox.inbox = allocate_pinned<std::byte>(layout_.step_bytes);
      mailbox.outbox = allocate_pinned<ReadoutResult>(layout_.largest.readouts);
    }
  }

  ~CudaExecutor() override { cudaStreamSynchronize(stream_.get()); }

  void submit(const Step& step) override {
    const size_t turn = submitted_++ % kStepsInFlight;
    Mailbox& mailbox = mailboxes_[turn];
    update_slots(step, mailbox);
    mailbox.top_logprobs.clear();
    for (const Step::Readout& readout : step.readouts) mailbox.top_logprobs.push_back(readout.top_logprobs);

    const StepShape shape = shape_of(step);
    last_ = &runnable_for(bucket_of(shape));
    last_rows_ = shape.rows();
    const StepCounts counts = last_->schedule.step.write(step, folded_, mailbox.inbox.get());
    const auto launch_all = [&] {
      Queue queue{stream_.get(), layout_.gpu.hopper, stamps_.get(), counts, mailbox.inbox.get(), mailbox.outbox.get()};
      for (const Kernel& kernel : last_->schedule.kernels) {
        std::visit([&](const auto& arguments) { launch(arguments, queue); }, kernel);
        ++queue.stamp;
      }
    };
    if (shape.prefill_rows > 0) {
      launch_all();
    } else {
      if (!last_->graphs[turn]) last_->graphs[turn] = capture(stream_.get(), launch_all);
      check(cudaGraphLaunch(last_->graphs[turn].get(), stream_.get()), "starting a step");
    }
    check(cudaEventRecord(mailbox.done.get(), stream_.get()), "starting a step");
  }

  std::vector<ScoredToken> collect() override {
    const Mailbox& mailbox = mailboxes_[collected_++ % kStepsInFlight];
    check(cudaEventSynchronize(mailbox.done.get()), "running a step");
    std::vector<ScoredToken> tokens(mailbox.top_logprobs.size());
    for (size_t i = 0; i < tokens.size(); ++i) {
      const ReadoutResult& result = mailbox.outbox.get()[i];
      tokens[i].token = result.token;
      if (mailbox.top_logprobs[i] == kNoLogprobs) continue;
      const int top = std::min(mailbox.top_logprobs[i], layout_.program.vocab_size());
      tokens[i] = {result.token, result.logprob, result.rank, {result.top, result.top + top}};
    }
    return tokens;
  }

  const Plan& last_plan() const override { return last_->schedule.plan; }

  // A launch's time runs from its predecessor's end to its own, so the times add up to the step's although they
  // overlap.
  std::vector<double> last_launch_seconds() override {
    const std::vector<Kernel>& kernels = last_->schedule.kernels;
    std::vector<uint64_t> stamps(kernels.size() + 1);
    check(cudaMemcpy(stamps.data(), stamps_.get(), stamps.size() * sizeof(uint64_t), cudaMemcpyDeviceToHost),
          "reading times");
    if (!std::holds_alternative<Sample>(kernels.back()))
      stamps.back() = stamps[kernels.size() - 1];  // no end is recorded
    std::vector<double> seconds;
    for (size_t i = 0; i < kernels.size(); ++i)
      seconds.push_back(1e-9 * static_cast<int64_t>(stamps[i + 1] - stamps[i]));
    return seconds;
  }

  std::vector<float> read(Value kept) override {
    const ValueInfo& info = layout_.program.info(kept);
    const DType dtype = layout_.precision[info.role];
    const int64_t stride = layout_.stride(kept);
    std::vector<std::byte> stored(last_rows_ * stride * size_of(dtype));
    check(cudaMemcpy(stored.data(), layout_.values[kept.id], stored.size(), cudaMemcpyDeviceToHost), "reading a value");
    std::vector<float> values;
    for (int row = 0; row < last_rows_; ++row) {
      for (int col = 0; col < info.width; ++col) values.push_back(load_float(dtype, stored.data(), row * stride + col));
    }
    return values;
  }

 private:
  void update_slots(const Step& step, Mailbox& mailbox) {
    for (const CopyBatch& batch : plan_copies(step, folded_)) {
      apply_copies(batch, cache_arrays_.get(), static_cast<int>(layout_.memory.cache_arrays().size()), stream_.get());
    }
    const int64_t vocab_size = layout_.program.vocab_size();
    for (const Step::Admission& admission : step.admissions) {
      if (!adjusts_logits(admission)) continue;
      check(cudaMemsetAsync(layout_.token_records + admission.slot * vocab_size, 0, vocab_size * 4, stream_.get()),
            "updating slots");
    }
    patches_.clear();
    add_patches(layout_, step, patches_);
    if (patches_.empty()) return;
    if (patches_.size() > mailbox.patch_capacity) {
      mailbox.patch_capacity = std::max<size_t>(2 * patches_.size(), 1 << 16);
      mailbox.patches = allocate_pinned<Patch>(mailbox.patch_capacity);
    }
    std::ranges::copy(patches_, mailbox.patches.get());
    apply_patches(mailbox.patches.get(), static_cast<int>(patches_.size()), stream_.get());
  }

  Runnable& runnable_for(const StepShape& bucket) {
    constexpr size_t kMostSchedules = 256;
    const std::array key{bucket.prefill_rows, bucket.decode_rows, bucket.readouts};
    if (const auto found = runnables_.find(key); found != runnables_.end()) return found->second;
    if (runnables_.size() >= kMostSchedules)
      std::erase_if(runnables_, [](const auto& entry) { return entry.first[0] > 0; });
    return runnables_.emplace(key, Runnable{layout_.schedule(bucket)}).first->second;
  }

  DeviceArray<std::byte> memory_;
  Layout layout_;
  DeviceArray<CacheArray> cache_arrays_ = allocate_device<CacheArray>(layout_.memory.cache_arrays().size() + 1);
  DeviceArray<uint64_t> stamps_;
  Stream stream_ = make_stream();
  std::array<Mailbox, kStepsInFlight> mailboxes_;
  std::map<std::array<int, 3>, Runnable> runnables_;
  std::vector<int> folded_;
  std::vector<Patch> patches_;
  Runnable* last_ = nullptr;
  int last_rows_ = 0;
  size_t submitted_ = 0;
  size_t collected_ = 0;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Gpu& gpu, const Program& program, const Precision& precision,
                                        const Capacity& capacity) {
  return std::make_unique<CudaExecutor>(gpu, program, precision, capacity);
}

}  // namespace sluice::cuda
