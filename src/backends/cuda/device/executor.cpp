#include <algorithm>
#include <array>
#include <map>

#include "backends/cuda/device/copier.h"
#include "backends/cuda/device/device.h"
#include "backends/cuda/device/expert_host.h"
#include "backends/cuda/device/handles.h"
#include "backends/cuda/device/upload.h"
#include "backends/cuda/plan/gemm_tiling.h"
#include "backends/cuda/plan/patches.h"
#include "runtime/traffic.h"

namespace sluice::cuda {

namespace {

// A step in flight talks to the device through pinned memory of its own.
struct Mailbox {
  PinnedArray<std::byte> inbox;
  PinnedArray<ReadoutResult> outbox;
  PinnedArray<Token> decoded_tokens;
  PinnedBuffer<Patch> patches;
  PinnedBuffer<uint32_t> masks;
  PinnedBuffer<float> features, conditions, vectors;
  std::span<const float> pooled;  // within `vectors`
  Event drafted = make_event(), done = make_event();
  std::vector<int> top_logprobs;  // of each readout
};

// Decode steps replay a graph. Prefill steps are long enough to hide their launches, and vary too much for graphs.
struct Runnable {
  Schedule schedule;
  std::map<std::array<size_t, 3>, Graph> graphs;  // by mailbox, first launch and end
  size_t last_use = 0;
};

// A step with masks stops twice: once the model has its tokens, and before the model's logits are sampled.
size_t after_drafts(const Schedule& schedule) {
  const auto embeds = [](const Kernel& kernel) {
    const Embed* embed = std::get_if<Embed>(&kernel);
    return embed != nullptr && embed->by == Embed::By::token;
  };
  return schedule.kernels.rend() - std::find_if(schedule.kernels.rbegin(), schedule.kernels.rend(), embeds);
}

size_t before_sampling(const Schedule& schedule) {
  const auto samples = [](const Kernel& kernel) {
    return std::holds_alternative<Sample>(kernel) && !std::get<Sample>(kernel).drafting;
  };
  return std::ranges::find_if(schedule.kernels, samples) - schedule.kernels.begin();
}

bool records_end(const Kernel& kernel) {
  return std::holds_alternative<Sample>(kernel) || std::holds_alternative<AttentionStore>(kernel) ||
         std::holds_alternative<Pool>(kernel);
}

class CudaExecutor : public Executor {
 public:
  CudaExecutor(const Gpu& gpu, const Program& program, const Precision& precision, const Capacity& capacity,
               const Options& options)
      : offload_(Offload::of(program, options)),
        memory_(allocate_device<std::byte>(
            Layout(gpu, program, precision, capacity, nullptr, offload_.get()).memory.size())),
        layout_(gpu, program, precision, capacity, memory_.get(), offload_.get()),
        stamps_(allocate_device<uint64_t>(layout_.largest_schedule().kernels.size() + 1)),
        copier_(layout_.memory, capacity) {
    check(cudaMemset(memory_.get(), 0, layout_.memory.size()), "clearing GPU memory");
    check(cudaMemset(layout_.split_sums, kNoSum & 0xFF, split_sum_bytes(gpu)), "clearing GPU memory");
    upload_weights(layout_.memory);
    if (offload_) expert_host_.emplace(*offload_, options.load_on_host, std::min(capacity.rows, kMostHostRows));
    for (Mailbox& mailbox : mailboxes_) {
      mailbox.inbox = allocate_pinned<std::byte>(layout_.inbox_bytes);
      mailbox.outbox = allocate_pinned<ReadoutResult>(layout_.largest.readouts);
      mailbox.decoded_tokens = allocate_pinned<Token>(layout_.largest.decode_rows);
      if (offload_) mailbox.done = make_event(cudaEventBlockingSync);  // the experts need the core
    }
  }

  ~CudaExecutor() override { cudaStreamSynchronize(stream_.get()); }

  void submit(const Step& step) override {
    stage(step);
    const Schedule& schedule = last_->schedule;
    const Mailbox& mailbox = last_mailbox();
    awaited_masks_ = std::ranges::count(step.readouts, true, &Step::Readout::masked);
    if (awaited_masks_ == 0) return run(0, schedule.kernels.size(), mailbox.done);
    run(0, after_drafts(schedule), mailbox.drafted);
    run(after_drafts(schedule), before_sampling(schedule), nullptr);
  }

  void submit_in_parts(const Step& step) override {
    stage(step);
    parts_run_ = 0;
  }

  bool run_part() override {
    const Event& done = last_mailbox().done;
    run(parts_run_, parts_run_ + 1, done);
    check(cudaEventSynchronize(done.get()), "running a step");
    return ++parts_run_ < last_->schedule.kernels.size();
  }

  std::vector<Token> await_drafts() override {
    if (awaited_masks_ == 0) fail("no step is waiting for masks");
    const Mailbox& mailbox = last_mailbox();
    check(cudaEventSynchronize(mailbox.drafted.get()), "drafting");
    return {mailbox.decoded_tokens.get(), mailbox.decoded_tokens.get() + counts_.decode_rows};
  }

  // The rest of the step is queued only now, so the GPU never waits for the host inside a kernel.
  void supply_masks(std::span<const uint32_t> masks) override {
    if (awaited_masks_ == 0 || masks.size() != awaited_masks_ * mask_words(layout_.program.vocab_size()))
      fail("{} words of masks were supplied for {} masked readouts", masks.size(), awaited_masks_);
    Mailbox& mailbox = last_mailbox();
    check(cudaMemcpyAsync(layout_.masks, mailbox.masks.hold(masks), masks.size_bytes(), cudaMemcpyHostToDevice,
                          stream_.get()),
          "copying masks");
    awaited_masks_ = 0;
    run(before_sampling(last_->schedule), last_->schedule.kernels.size(), mailbox.done);
  }

  std::vector<ScoredToken> collect() override {
    if (awaited_masks_ > 0 && collected_ + 1 == submitted_) fail("a step was collected before its masks were supplied");
    const Mailbox& mailbox = mailboxes_[collected_++ % kStepsInFlight];
    check(cudaEventSynchronize(mailbox.done.get()), "running a step");
    std::vector<ScoredToken> tokens(mailbox.top_logprobs.size());
    for (size_t i = 0; i < tokens.size(); ++i) {
      const ReadoutResult& result = mailbox.outbox.get()[i];
      tokens[i].token = result.token;
      if (mailbox.top_logprobs[i] == kNoLogprobs || result.token == kRejected) continue;
      const int top = std::min(mailbox.top_logprobs[i], layout_.program.vocab_size());
      tokens[i] = {result.token, result.logprob, result.rank, {result.top, result.top + top}};
    }
    return tokens;
  }

  std::vector<float> take_vectors() override {
    const std::span pooled = mailboxes_[(collected_ - 1) % kStepsInFlight].pooled;
    return {pooled.begin(), pooled.end()};
  }

  const Plan& last_plan() const override { return last_->schedule.plan; }

  // A launch's time runs from its predecessor's end to its own, so the times add up to the step's although they
  // overlap.
  std::vector<double> last_launch_seconds() override {
    const std::vector<Kernel>& kernels = last_->schedule.kernels;
    std::vector<uint64_t> stamps(kernels.size() + 1);
    check(cudaMemcpy(stamps.data(), stamps_.get(), stamps.size() * sizeof(uint64_t), cudaMemcpyDeviceToHost),
          "reading times");
    if (!records_end(kernels.back())) stamps.back() = stamps[kernels.size() - 1];
    std::vector<double> seconds;
    for (size_t i = 0; i < kernels.size(); ++i)
      seconds.push_back(1e-9 * static_cast<int64_t>(stamps[i + 1] - stamps[i]));
    return seconds;
  }

  std::vector<float> read(Value kept) override {
    const ValueInfo& info = layout_.program.info(kept);
    const DType dtype = layout_.precision[info.role];
    const int64_t stride = layout_.stride(kept);
    std::vector<std::byte> stored(counts_.rows * stride * size_of(dtype));
    check(cudaMemcpy(stored.data(), layout_.values[kept.id], stored.size(), cudaMemcpyDeviceToHost), "reading a value");
    std::vector<float> values;
    for (int row = 0; row < counts_.rows; ++row) {
      for (int col = 0; col < info.width; ++col) values.push_back(load_float(dtype, stored.data(), row * stride + col));
    }
    return values;
  }

 private:
  size_t last_turn() const { return (submitted_ - 1) % kStepsInFlight; }
  Mailbox& last_mailbox() { return mailboxes_[last_turn()]; }

  // All of a submit but its launches.
  void stage(const Step& step) {
    if (awaited_masks_ > 0) fail("a step was submitted before the masks of the one before");
    ++submitted_;
    Mailbox& mailbox = last_mailbox();
    update_slots(step, mailbox);
    if (!step.conditions.empty()) {
      check(cudaMemcpyAsync(layout_.conditions, mailbox.conditions.hold(step.conditions),
                            std::span(step.conditions).size_bytes(), cudaMemcpyHostToDevice, stream_.get()),
            "copying conditions");
    }
    mailbox.top_logprobs.clear();
    for (const Step::Readout& readout : step.readouts) mailbox.top_logprobs.push_back(readout.top_logprobs);

    last_ = &runnable_for(shape_of(step));
    counts_ = last_->schedule.step.write(step, mailbox.inbox.get(), host_vectors(step, mailbox));
  }

  // Queues launches [first, end) of the last step, and then `event` if there is one.
  void run(size_t first, size_t end, const Event& event) {
    const Mailbox& mailbox = last_mailbox();
    const auto launch_all = [&] {
      Queue queue{stream_.get(), layout_.gpu.hopper,  stamps_.get() + first,
                  counts_,       mailbox.inbox.get(), mailbox.outbox.get()};
      if (awaited_masks_ > 0) queue.decoded_tokens = mailbox.decoded_tokens.get();
      for (size_t i = first; i < end; ++i, ++queue.stamp)
        std::visit([&](const auto& arguments) { launch(arguments, queue); }, last_->schedule.kernels[i]);
    };
    if (counts_.prefills > 0) {
      launch_all();
    } else {
      Graph& graph = last_->graphs[{last_turn(), first, end}];
      if (!graph) graph = capture(stream_.get(), launch_all);
      check(cudaGraphLaunch(graph.get(), stream_.get()), "starting a step");
    }
    if (event) check(cudaEventRecord(event.get(), stream_.get()), "starting a step");
  }

  // Each element crosses the bus once, so kernels use pinned memory directly.
  HostVectors host_vectors(const Step& step, Mailbox& mailbox) const {
    const size_t width = layout_.step_needs.feature_width;
    size_t features = 0, pooled = 0;
    for (const Step::Features& run : step.features) features += run.rows * width;
    for (const Step::Pool& pool : step.pools)
      pooled += size_t{1} * (pool.each ? pool.rows : 1) * layout_.step_needs.pooled_width;
    float* next = mailbox.features.room_for(features);
    const HostVectors vectors{next, mailbox.vectors.room_for(pooled)};
    for (const Step::Features& run : step.features) next = std::copy_n(run.values.get(), run.rows * width, next);
    mailbox.pooled = {vectors.pooled, pooled};
    return vectors;
  }

  void update_slots(const Step& step, Mailbox& mailbox) {
    copier_.copy(step, stream_.get());
    const int64_t vocab_size = layout_.program.vocab_size();
    for (const Step::Admission& admission : step.admissions) {
      if (!adjusts_logits(admission)) continue;
      check(cudaMemsetAsync(layout_.token_records + admission.slot * vocab_size, 0, vocab_size * 4, stream_.get()),
            "updating slots");
    }
    patches_.clear();
    add_patches(layout_, step, patches_);
    if (patches_.empty()) return;
    apply_patches(mailbox.patches.hold(patches_), static_cast<int>(patches_.size()), stream_.get());
  }

  Runnable& runnable_for(const StepShape& shape) {
    constexpr size_t kMostSchedules = 128;
    const Bucket bucket = Bucket::of(layout_.program, shape);
    auto found = runnables_.find(bucket);
    if (found == runnables_.end()) {
      if (runnables_.size() >= kMostSchedules) {  // one without graphs is cheaper to make again
        runnables_.erase(std::ranges::min_element(runnables_, {}, [](const auto& entry) {
          return entry.second.last_use + (entry.second.graphs.empty() ? 0 : 1 << 16);
        }));
      }
      found = runnables_.emplace(bucket, Runnable{layout_.schedule(shape)}).first;
    }
    found->second.last_use = submitted_;
    return found->second;
  }

  std::unique_ptr<Offload> offload_;
  DeviceArray<std::byte> memory_;
  Layout layout_;
  DeviceArray<uint64_t> stamps_;
  Copier copier_;
  std::optional<ExpertHost> expert_host_;
  Stream stream_ = make_stream();
  std::array<Mailbox, kStepsInFlight> mailboxes_;
  std::map<Bucket, Runnable> runnables_;
  std::vector<Patch> patches_;
  Runnable* last_ = nullptr;
  StepCounts counts_;  // of the last step
  size_t awaited_masks_ = 0;
  size_t parts_run_ = 0;
  size_t submitted_ = 0;
  size_t collected_ = 0;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Gpu& gpu, const Program& program, const Precision& precision,
                                        const Capacity& capacity, const Options& options) {
  return std::make_unique<CudaExecutor>(gpu, program, precision, capacity, options);
}

}  // namespace sluice::cuda
