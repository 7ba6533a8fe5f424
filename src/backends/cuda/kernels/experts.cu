#include "backends/cuda/kernels/activation.cuh"
#include "backends/cuda/kernels/gemm_loaders.cuh"
#include "backends/cuda/kernels/launch.cuh"
#include "backends/cuda/kernels/narrow_product.cuh"
#include "backends/cuda/kernels/scores.cuh"

// A mixture of experts for a few rows, on Hopper. Resident blocks draw tickets for the items of all phases, in order,
// so weights stream without a break and no block is left with a long tail. An item waits only for its own inputs. Every
// block groups the rows by expert for itself, which is quicker than telling the others.
//
// One warp draws the tickets and streams weights, one brings the inputs, eight multiply and route, and one publishes
// what they store. A stage holds a Brief, a padded row of inputs for each token, then [strip][tile] weights.
namespace sluice::cuda {
namespace {

using Phase = ExpertsPhase;
constexpr int kWarps = Experts::kWarps, kGroupRows = Experts::kGroupRows, kThreads = 32 * (kWarps + 4);
constexpr int kTasks = 6;
constexpr int kExpertGroups = Experts::kMostRows / kGroupRows;  // at most

struct Maps {
  CUtensorMap weights[Phase::kCount];
};

struct alignas(16) Task {
  static constexpr int kRoute = Phase::kCount, kEnd = kRoute + 1;

  uint64_t rows;  // a bit for each
  uint8_t phase;
  uint16_t group;  // as Experts::hidden counts them
  uint16_t run, expert;

  __device__ bool is_up() const { return phase == Phase::kSharedUp || phase == Phase::kUp; }
  __device__ bool is_down() const { return phase >= Phase::kSharedDown; }
};

// What the epilogue needs. It comes with an item's last stage.
struct Brief {
  float scales[kWarps * kStripRows];
  float biases[kWarps * kStripRows];
  double2 squares[kGroupRows];  // the first is the input row's
  struct Target {
    int row;
    float weight;
  } targets[kGroupRows];
};

constexpr int kInputsOffset = round_up<int>(sizeof(Brief), 128), kRowPadding = 16;
static_assert(kInputsOffset + kGroupRows * kRowPadding == Experts::kBriefBytes);

struct Tables {
  Phase phases[Phase::kCount];  // the constant cache is slow to index
  Task tasks[kTasks];
  std::byte task_barriers[kTasks * Ring::kBarrierBytes];
  std::byte stage_barriers[Experts::kMostStages * Ring::kBarrierBytes];
  uint64_t done;
  // A weight whose last bits give way to the expert's number.
  uint32_t choices[Experts::kMostRows][kMaxChoices];
  // These start as zeros.
  struct alignas(16) Tallies {
    uint64_t rows_of[kMaxExperts];  // a bit for each row that chose the expert
    unsigned counts[kMaxExperts];
    uint32_t groups[kMaxExperts * kExpertGroups / 32];  // a bit for each that exists, expert after expert
  } tallies;
};

static_assert(sizeof(Tables) <= Experts::kTableBytes);

constexpr uint32_t kExpertBits = 2 * kMaxExperts - 1;  // all set for kAbsent

// What all roles share. The second part of a task is full when its results are stored.
struct Block {
  const Experts& job;
  Tables& tables;
  Ring tasks, stages;
  int rows;

  __device__ __forceinline__ Task await_task() const {
    tasks.await_full();
    return *at_shared<Task>(tasks.data());
  }

  __device__ __forceinline__ Brief& brief() const { return *at_shared<Brief>(stages.data()); }
  __device__ __forceinline__ int row_groups() const { return ceil_div<unsigned>(rows, kGroupRows); }
  __device__ __forceinline__ int shared_groups() const { return job.shared ? row_groups() : 0; }

  __device__ __forceinline__ unsigned* finished(int group) const {
    return job.finished + group * (Experts::kRowCounters / kMaxChoices);
  }
};

__device__ __forceinline__ int input_pitch(int stage_tiles) { return stage_tiles * kPanelRowBytes + kRowPadding; }
__device__ __forceinline__ int weights_offset(int stage_tiles) {
  return kInputsOffset + kGroupRows * input_pitch(stage_tiles);
}

// Of the warps that route and the two that read their tables.
__device__ __forceinline__ void arrive_routed() {
  asm volatile("bar.arrive 2, %0;" ::"n"(32 * kWarps + 64) : "memory");
}
__device__ __forceinline__ void await_routed() { asm volatile("bar.sync 2, %0;" ::"n"(32 * kWarps + 64) : "memory"); }

// The lanes' mask of the bits of `word` that have from `first` to first + count - 1 set bits below them.
__device__ __forceinline__ uint32_t set_bits(uint32_t word, int first, unsigned count) {
  return word & __ballot_sync(kAllLanes, __popc(word & (1U << lane_index()) - 1) - first < count);
}

template <int kPerLane>
class Dealer : Block {
 public:
  __device__ __forceinline__ Dealer(const Block& block, const Maps& maps)
      : Block(block), maps_(maps), oldest_(stages) {}

  __device__ __forceinline__ void run() {
    ticket_ = blockIdx.x;
    draw();
    deal<Phase::kRouter>(row_groups());
    deal<Phase::kSharedUp>(row_groups());
    post({.phase = Task::kRoute});
    await_routed();
    const int groups = count_groups();
    deal<Phase::kUp>(groups);
    deal<Phase::kSharedDown>(row_groups());
    deal<Phase::kDown>(groups);
    post({.phase = Task::kEnd});
    if (blockIdx.x == 0) *static_cast<volatile unsigned*>(job.next_turn) = 1;
    if (job.next.weights) prefetch_next(job.next, {shared_address(&tables.done)});
  }

 private:
  static constexpr int kLaneWords = kPerLane * kExpertGroups / 32;

  // An item ahead. atomicAdd would wait for the result at once, to share it among the lanes.
  __device__ __forceinline__ void draw() {
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%1], 0xFFFFFFFF; }"
                 : "=r"(drawn_)
                 : "l"(job.tickets), "r"(lane_index()));
  }

  template <int kPhase>
  __device__ __forceinline__ void deal(int groups) {
    const Phase& phase = job.phases[kPhase];
    const unsigned first = end_;
    end_ += groups * phase.runs;
#pragma unroll 1
    for (; ticket_ < end_; draw()) {
      const unsigned index = ticket_ - first, group = __fdividef(index + 0.5F, phase.runs);
      Task task{.phase = kPhase,
                .group = static_cast<uint16_t>(group),
                .run = static_cast<uint16_t>(index - group * phase.runs)};
      if constexpr (kPhase == Phase::kUp || kPhase == Phase::kDown) {
        find_group(task);
      } else {
        task.rows = uint64_t{(1U << min(rows - group * kGroupRows, kGroupRows)) - 1} << group * kGroupRows;
      }
      post(task);
      load(phase, maps_.weights[kPhase], task, kPhase == Phase::kUp || kPhase == Phase::kDown || rows <= kGroupRows);
      ticket_ = gridDim.x + uniform(drawn_);
    }
  }

  __device__ __forceinline__ void post(const Task& task) {
    tasks.await_free();
    if (lane_index() == 0) *at_shared<Task>(tasks.data()) = task;
    tasks.full().arrive_as_warp();
    tasks.advance();
  }

  __device__ __forceinline__ int count_groups() {
    int own = 0;
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) own += __popc(tables.tallies.groups[lane_index() * kLaneWords + i]);
    int end = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, end, distance);
      if (lane_index() >= distance) end += earlier;
    }
    groups_before_ = end - own;
    return __shfl_sync(kAllLanes, end, 31);
  }

  // An expert's rows are cut into groups in their order, and so in the same way in every block.
  __device__ __forceinline__ void find_group(Task& task) const {
    const int lane = 31 - __clz(__ballot_sync(kAllLanes, groups_before_ <= task.group));
    int index = lane * kLaneWords, left = task.group - __shfl_sync(kAllLanes, groups_before_, lane);
    uint32_t word = tables.tallies.groups[index];
#pragma unroll 1
    for (; left >= __popc(word); word = tables.tallies.groups[++index]) left -= __popc(word);
    const unsigned bit = 32 * index + 31 - __clz(set_bits(word, left, 1));
    task.expert = bit / kExpertGroups;
    task.group += shared_groups();
    const uint64_t all = tables.tallies.rows_of[task.expert];
    const int first = bit % kExpertGroups * kGroupRows;
    task.rows = set_bits(all, first, kGroupRows) | uint64_t{set_bits(all >> 32, first - __popc(all), kGroupRows)} << 32;
  }

  __device__ __forceinline__ void load(const Phase& phase, const CUtensorMap& map, const Task& task, bool once) {
#pragma unroll 1
    for (int tile = 0; tile < phase.weights.k_tiles; tile += phase.stage_tiles, stages.advance()) {
      if (in_flight_ == job.window) {
        oldest_.await_full(kWeights);
        oldest_.advance();
      } else {
        ++in_flight_;
      }
      stages.await_free();
      if (is_elected()) {
        copy_box(stages.data() + weights_offset(phase.stage_tiles), map,
                 {tile, task.run * phase.item_strips, task.expert}, phase.box_bytes, stages.full(kWeights), once);
      }
    }
  }

  const Maps& maps_;
  Ring oldest_;
  int in_flight_ = 0;
  unsigned ticket_, drawn_, end_ = 0;
  int groups_before_;  // those of this lane's experts
};

class Feeder : Block {
 public:
  __device__ __forceinline__ explicit Feeder(const Block& block) : Block(block) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    for (;; tasks.advance()) {
      const Task task = await_task();
      tasks.free().arrive_as_warp();
      if (task.phase == Task::kEnd) break;
      task.phase == Task::kRoute ? await_routed() : feed(task, stamp);
    }
    await_all_copies();
  }

 private:
  // Of this lane's token. Four lanes have each.
  __device__ __forceinline__ int row_of(const Task& task) const {
    uint64_t left = task.rows;
#pragma unroll 1
    for (int i = min(lane_ / 4, __popcll(task.rows) - 1); i > 0; --i) left &= left - 1;
    return __ffsll(left) - 1;
  }

  __device__ __forceinline__ Brief::Target output_of(const Task& task, int row) const {
    int choice = task.phase == Phase::kDown ? 0 : job.top_k;
#pragma unroll
    for (int round = 0; round < kMaxChoices / 4; ++round) {
      const int i = 4 * round + lane_ % 4;
      if (i < job.top_k && (tables.choices[row][i] & kExpertBits) == task.expert) choice = max(choice, i);
    }
    choice = lanes_max<1, 4>(choice);
    return {row * job.choices() + choice, __uint_as_float(tables.choices[row][choice] & ~kExpertBits)};
  }

  // One look covers the groups of the next few items too.
  __device__ __forceinline__ void await_hidden(int wanted) {
    const int group = min(wanted + lane_, Experts::kMostRows * kMaxChoices - 1);
    const int runs = group < shared_groups() ? job.phases[Phase::kSharedUp].runs : job.phases[Phase::kUp].runs;
    while (wanted - first_seen_ >= 32 || (seen_finished_ >> (wanted - first_seen_) & 1) == 0) {
      seen_finished_ = __ballot_sync(kAllLanes, load_count(finished(group)) == runs);
      first_seen_ = wanted;
    }
    __syncwarp();
  }

  __device__ __forceinline__ void feed(const Task& task, uint64_t* stamp) {
    const Phase phase = tables.phases[task.phase];
    const int count = __popcll(task.rows), row = row_of(task), hidden_row = task.group * kGroupRows + lane_ / 4;
    const int pieces = 8 * phase.weights.k_tiles, stage_pieces = 8 * phase.stage_tiles,
              pitch = input_pitch(phase.stage_tiles);
    const uint4* inputs = reinterpret_cast<const uint4*>(task.is_down() ? job.hidden : job.input);
    const unsigned start = task.is_down() ? hidden_row * (job.hidden_stride / 8U) : row * pieces;
    const Brief::Target target = task.is_down() ? output_of(task, row) : Brief::Target{task.is_up() ? hidden_row : row};
    const int feature = task.run * phase.item_strips * kStripRows + 4 * lane_,
              features = phase.weights.strips * kStripRows;
    const int scales = task.expert * features + min(feature, features - 4);
    prefetch_line(phase.weights.row_scales + scales);
    if (!std::exchange(waited_, true)) await_predecessor(stamp);
    if (task.is_down()) await_hidden(task.group);

#pragma unroll 1
    for (int first = 0; first < pieces; stages.advance()) {
      stages.await_free();
      // Past the end of K the weights are zeros, and any finite inputs will do.
      const uint32_t stage = stages.data() + kInputsOffset + 16 * lane_;
      const unsigned piece = min(first + lane_, pieces - 1), further = min(first + lane_ + 32, pieces - 1);
#pragma unroll 2
      for (int token = 0; token < count; ++token) {
        const unsigned source = __shfl_sync(kAllLanes, start, 4 * token);
        copy_async_if(lane_ < stage_pieces, stage + token * pitch, inputs + (source + piece));
        if (stage_pieces > 32) copy_async(stage + token * pitch + 512, inputs + (source + further));
      }
      first += stage_pieces;
      if (first >= pieces) {
        const Staging& norm = job.input_norm;
        copy_async(shared_address(brief().scales + 4 * lane_), phase.weights.row_scales + scales);
        if (phase.biases) copy_async(shared_address(brief().biases + 4 * lane_), phase.biases + scales);
        copy_async_if(lane_ % 4 == 0 && norm.squares && !task.is_down(), shared_address(brief().squares + lane_ / 4),
                      norm.squares + row * norm.squares_stride);
        if (lane_ % 4 == 0) brief().targets[lane_ / 4] = target;
      }
      stages.full(kInputs).arrive_after_copies();
      stages.full(kInputs).arrive_as_warp();
    }
  }

  const int lane_ = in_register(lane_index());
  bool waited_ = false;
  int first_seen_ = 0;
  unsigned seen_finished_ = 0;  // a bit for each group from that one on
};

__device__ __forceinline__ void clear_absent(const Experts& job, int row, const Choice& choice) {
  const int pieces = job.phases[Phase::kDown].weights.strips * kStripRows / 8;
  for (unsigned left = __ballot_sync(kAllLanes, choice.expert == kAbsent); left != 0; left &= left - 1) {
    uint4* output = reinterpret_cast<uint4*>(job.outputs) + (row * job.choices() + __ffs(left) - 1) * pieces;
#pragma unroll 1
    for (int i = lane_index(); i < pieces; i += 32) output[i] = {};
  }
}

// This lane's choice for a row, as Tables::choices has it.
template <int kPerLane>
__device__ __forceinline__ uint32_t choose(const Experts& job, int row) {
  Scores<kPerLane> scores;
  do scores.load(job, row);
  while (!scores.complete());
  const Choice choice = scores.choose(job);
  if (__builtin_expect(job.held < job.experts, 0) && blockIdx.x == row) clear_absent(job, row, choice);
  return (__float_as_uint(choice.weight) + kMaxExperts & ~kExpertBits) | (choice.expert & kExpertBits);
}

// Memory is idle until the rows are routed. If most experts will be chosen, it fills L2 with some, at its own pace.
// They lie apart, so that memory has other items to serve while they are multiplied.
__device__ __forceinline__ void forecast(const Experts& job, const CUtensorMap& map) {
  constexpr int kSpacing = 3, kDelayStages = 2;  // the launch before is still loading
  const Phase& phase = job.phases[Phase::kUp];
  const long long start = clock64();
  for (int stage = 0; stage < job.forecast_stages; ++stage) {
    while (clock64() - start < (kDelayStages + stage) * job.stage_cycles) __nanosleep(50);
    const int run = blockIdx.x % phase.runs, expert = blockIdx.x / phase.runs * kSpacing;
    if (is_elected()) prefetch_box(map, {stage * phase.stage_tiles, run * kWarps, expert});
  }
}

// With more rows than warps, each block routes one for all. Publishing hidden rows waits for their stores to land,
// which takes as long as several stages.
template <int kPerLane>
__device__ __forceinline__ void publish(Block block, uint64_t* stamp) {
  bool routes = block.rows > kWarps && blockIdx.x < block.rows;
  for (;; block.tasks.advance()) {
    const Task task = block.await_task();
    if (task.phase != Phase::kRouter && std::exchange(routes, false)) {
      await_predecessor(stamp);
      const uint32_t choice = choose<kPerLane>(block.job, blockIdx.x);
      if (lane_index() < kMaxChoices) __stcg(block.job.published + blockIdx.x * kMaxChoices + lane_index(), choice);
    }
    block.tasks.await_full(1);
    if (task.phase == Task::kEnd) break;
    block.tasks.free().arrive_as_warp();
    if (task.is_up() && lane_index() == 0) count_up(block.finished(task.group));
  }
  if (lane_index() == 0) Barrier{shared_address(&block.tables.done)}.arrive();
}

template <int kPerLane>
class Multiplier : Block {
 public:
  __device__ __forceinline__ Multiplier(const Block& block, int warp) : Block(block), warp_(warp) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    await_predecessor(stamp);
    for (;; tasks.advance()) {
      const int phase = uniform(await_task().phase);
      if (phase == Task::kRoute) route();
      if (phase < Phase::kCount) multiply(tables.phases[phase], phase == Phase::kRouter);
      tasks.full(1).arrive_as_warp();
      if (phase == Task::kEnd) break;
    }
  }

 private:
  __device__ __forceinline__ void route() const {
    if (rows <= kWarps) {
      if (warp_ < rows) tally(warp_, lane_, choose<kPerLane>(job, warp_));
    } else {
      const int row = threadIdx.x / 4;
      uint4 four{};
      do {
        if (row < rows) four = load_afresh(reinterpret_cast<const uint4*>(job.published) + threadIdx.x);
      } while (max(max(four.x, four.y), max(four.z, four.w)) == kNoSum);
      const uint32_t choices[]{four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4 && row < rows; ++i) tally(row, threadIdx.x % 4 * 4 + i, choices[i]);
    }
    arrive_routed();
  }

  __device__ __forceinline__ void tally(int row, int index, uint32_t choice) const {
    if (index < kMaxChoices) tables.choices[row][index] = choice;
    const unsigned expert = choice & kExpertBits;
    if (index >= job.top_k || expert == kExpertBits) return;
    Tables::Tallies& tallies = tables.tallies;
    const unsigned bit = expert * kExpertGroups + atomicAdd(tallies.counts + expert, 1) / kGroupRows;
    atomicOr(reinterpret_cast<unsigned*>(tallies.rows_of + expert) + row / 32, 1U << row % 32);
    atomicOr(tallies.groups + bit / 32, 1U << bit % 32);
  }

  __device__ __forceinline__ void multiply(const Phase& phase, bool router) {
    float4 sums;
    if (router) {
      sums = sum<Codec<Packing::bf16>, 1, kWarps>(phase.weights.k_tiles);
      add_across_warps(sums);
    } else {
      with_codec(static_cast<Packing>(uniform(static_cast<int>(phase.weights.packing))), [&](auto codec) {
        constexpr int kTiles = Experts::stage_tiles_of(decltype(codec)::kPacking);
        sums = sum<decltype(codec), kTiles, kTiles>(phase.weights.k_tiles);
      });
    }
    if (warp_ < phase.item_strips) store(sums, phase);
    stages.free().arrive_as_warp();
    stages.advance();
  }

  // Over the warp's kTiles of each stage. It leaves the last stage unfreed.
  template <typename Codec, int kTiles, int kStageTiles>
  __device__ __forceinline__ float4 sum(int k_tiles) {
    constexpr int kBytes = tile_bytes(Codec::kPacking);
    const int to_scales = in_register(distance_to_scales(Codec::kPacking));
    const int weights = in_register(weights_offset(kStageTiles) + warp_ * kTiles * kBytes + 16 * lane_);
    const int inputs = in_register(kInputsOffset + lane_ % 8 * input_pitch(kStageTiles) + lane_ / 8 * 16 +
                                   (kTiles < kStageTiles ? warp_ * kPanelRowBytes : 0));
    NarrowProduct product;
#pragma unroll 1
    for (int left = uniform(k_tiles);; stages.advance()) {
      stages.await_full(kWeights);
      typename Codec::Share shares[kTiles];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        shares[tile] = Codec::load(stages.data() + weights + tile * kBytes, to_scales);
      stages.await_full(kInputs);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile)
        product.add_tile<Codec>(shares[tile], stages.data() + inputs + tile * kPanelRowBytes);
      left -= kStageTiles;
      if (left <= 0) return product.sums();
      stages.free().arrive_as_warp();
    }
  }

  // Into the first warp, through the tile that each has used up.
  __device__ __forceinline__ void add_across_warps(float4& sums) const {
    const auto part = [&](int warp) {
      return at_shared<float4>(stages.data() + weights_offset(kWarps) + warp * tile_bytes(Packing::bf16) + 16 * lane_);
    };
    *part(warp_) = sums;
    synchronise_first<32 * kWarps>();
    if (warp_ > 0) return GroupCore::see_shared_writes();  // the copy engine will overwrite them
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) accumulate(sums, 1, *part(warp));
  }

  // A lane has two neighbouring features of two tokens.
  __device__ __forceinline__ void store(float4 sums, const Phase& phase) const {
    const Task task = *at_shared<Task>(tasks.data());
    const int own = warp_ * kStripRows + lane_ / 4 * 2, feature = task.run * phase.item_strips * kStripRows + own;
    const int features = phase.weights.strips * kStripRows, first = lane_ % 4 * 2;
    const int count = feature < features ? __popcll(task.rows) - first : 0;
    const float2 scales = *reinterpret_cast<const float2*>(brief().scales + own);
    const float2 biases = phase.biases ? *reinterpret_cast<const float2*>(brief().biases + own) : float2{};
    const Brief::Target targets[2]{brief().targets[first], brief().targets[first + 1]};
    const auto store_both = [&](auto factor, auto write) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float by = factor(i);
        write(i < count, targets[i], fmaf((i ? sums.y : sums.x) * scales.x, by, biases.x),
              fmaf((i ? sums.w : sums.z) * scales.y, by, biases.y));
      }
    };
    const auto norm = [&](int i) {
      return inverse_rms(job.input_norm, job.input_norm.squares ? brief().squares[first + i].x : 0);
    };
    if (task.is_down()) {
      store_both([](int) { return 1.0F; },
                 [&](bool live, Brief::Target to, float even, float odd) {
                   if (live) store_pair(job.outputs + (to.row * features + feature), even * to.weight, odd * to.weight);
                 });
    } else if (task.phase == Phase::kRouter) {
      store_both(norm, [&](bool live, Brief::Target to, float even, float odd) {
        if (live) __stcg(reinterpret_cast<float2*>(job.logits + (to.row * features + feature)), float2{even, odd});
      });
    } else if (__builtin_expect(job.gated && job.activation == Activation::silu, 1)) {
      store_both(norm, [&](bool live, Brief::Target to, float gate, float up) {
        if (live) job.hidden[to.row * job.hidden_stride + feature / 2] = narrow(silu(gate) * up);
      });
    } else {
      store_both(norm, [&](bool live, Brief::Target to, float even, float odd) {
        Bf16* row = job.hidden + to.row * job.hidden_stride;
        if (live && job.gated) row[feature / 2] = narrow(activate(job.activation, even, odd));
        if (live && !job.gated)
          store_pair(row + feature, activate(job.activation, even), activate(job.activation, odd));
      });
    }
  }

  int warp_;
  const int lane_ = in_register(lane_index());
};

// So few registers leave room for a GEMM's block on the same multiprocessor, and for Combine's.
template <int kPerLane>
__global__ void __maxnreg__(kPerLane > 8 ? 96 : 64)
    experts_kernel(const __grid_constant__ Experts job, const __grid_constant__ Maps maps, uint64_t* stamp) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) std::byte shared[];
  Tables& tables = *reinterpret_cast<Tables*>(shared);
  const int warp = warp_index();
  const Block block{job, tables,
                    Ring(shared_address(tables.tasks), shared_address(tables.task_barriers), kTasks, sizeof(Task)),
                    Ring(shared_address(shared) + Experts::kTableBytes, shared_address(tables.stage_barriers),
                         job.stages, job.stage_bytes),
                    __ldcg(job.rows)};
  touch_arguments(job, shared_address(tables.choices));
  if (warp < Phase::kCount && is_elected()) {
    if (job.phases[warp].runs > 0) prefetch_map(maps.weights[warp]);
    tables.phases[warp] = job.phases[warp];
  }
  if (warp == 0) Scores<kPerLane>::prepare(job);
  for (int i = threadIdx.x; i < sizeof tables.tallies / 16; i += kThreads)
    reinterpret_cast<uint4*>(&tables.tallies)[i] = {};
  if (threadIdx.x == 0) Barrier{shared_address(&tables.done)}.initialise(1);
  block.tasks.prepare(2, 1, kWarps);
  block.stages.initialise(kWarps, 1, 33);

  if (warp < kWarps) {
    Multiplier<kPerLane>(block, warp).run(stamp);
  } else if (warp == kWarps) {
    Dealer<kPerLane>(block, maps).run();
  } else if (warp == kWarps + 1) {
    Feeder(block).run(stamp);
  } else if (warp == kWarps + 2) {
    publish<kPerLane>(block, stamp);
  } else {
    forecast(job, maps.weights[Phase::kUp]);
  }
#endif
}

}  // namespace

void launch(const Experts& job, const Queue& queue) {
  Maps maps{};
  for (int i = 0; i < Phase::kCount; ++i) {
    const Phase& phase = job.phases[i];
    if (phase.runs > 0) maps.weights[i] = map_weights(phase.weights, phase.stage_tiles, phase.item_strips);
  }
  dispatch<8, 16>(job.experts <= 256 ? 8 : 16, [&](auto per_lane) {
    enqueue<experts_kernel<per_lane.value>>(queue, {dim3(job.blocks), kThreads, job.shared_bytes}, job, maps);
  });
}

}  // namespace sluice::cuda
