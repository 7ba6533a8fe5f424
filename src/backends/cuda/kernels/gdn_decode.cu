#include "backends/cuda/kernels/gdn_decode/item.cuh"
#include "backends/cuda/kernels/prefetch.cuh"

// How the heads of the sequences that decode are shared among blocks.
namespace sluice::cuda {
namespace {

using namespace gdn_decode;

struct LoneItem {
  static constexpr bool kStreams = false;
  __device__ __forceinline__ bool at_first() const { return true; }
  __device__ __forceinline__ void decay(State& state, const Item&, float factor) const { state.scale(factor); }
};

// A block for each item. 112 registers leave room for a GEMM's block on the same multiprocessor.
template <typename Shared>
__global__ void __maxnreg__(112) gdn_decode_kernel(const __grid_constant__ GdnDecode layer, uint64_t* stamp) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  admit_successor();
  const Item item{look_up(layer, blockIdx.y), static_cast<int>(blockIdx.x)};
  if (item.span.rows == 0) return;
  request_norm_scale(layer, shared);
  request_log(layer, item, shared);
  await_turn(layer.turn);
  LoneItem source;
  decode(layer, item, shared, source, stamp);
}

struct StreamShared {
  float checkpoint[kGdnDim * kGdnDim];
  Shared<false> rest;
  uint64_t landed;
  Item items[2];                 // in turn. One without rows ends the block's work.
  Sequence sequences[kThreads];  // the first
};

// Draws and fetches the block's next item while it works on one, since memory would otherwise idle meanwhile. That is
// up to the last warp, which has least else to do.
class StreamSource {
 public:
  static constexpr bool kStreams = true;

  __device__ __forceinline__ StreamSource(const GdnDecode& layer, StreamShared& shared)
      : layer_(layer), shared_(shared) {
    draw();
    shared.sequences[threadIdx.x] = look_up(layer, threadIdx.x);
    if (threadIdx.x == 0) landed().initialise(1), GroupCore::see_shared_writes();
    __syncthreads();
    if (draws()) request(announce());
    __syncthreads();
    log_taken();
  }

  __device__ __forceinline__ const Item& take() {
    draw();
    return shared_.items[taken_++ % 2];
  }

  __device__ __forceinline__ bool at_first() const { return taken_ == 1; }

  __device__ __forceinline__ void decay(State& state, const Item& item, float factor) const {
    const float* next = draws() ? announce() : nullptr;
    landed().await((taken_ - 1) % 2);
    item.folded == 0 ? state.clear() : state.load_shared(shared_.checkpoint, factor);
    __syncthreads();
    if (draws()) request(next);
  }

  __device__ __forceinline__ void log_taken() const { request_log(layer_, shared_.items[taken_ % 2], shared_.rest); }

 private:
  static constexpr int kDrawer = kThreads - 32;

  static __device__ __forceinline__ bool draws() { return warp_index() == kDrawer / 32; }
  __device__ __forceinline__ Barrier landed() const { return {shared_address(&shared_.landed)}; }
  __device__ __forceinline__ void draw() { draw_ticket(ticket_, layer_.tickets, threadIdx.x == kDrawer); }

  // Turns the ticket into the next item, and gives its checkpoint. What has no room here yet comes as far as L2.
  __device__ __forceinline__ const float* announce() const {
    const unsigned ticket = __shfl_sync(kAllLanes, ticket_, 0), index = ticket / layer_.heads;
    const Item item{index < kThreads ? shared_.sequences[index] : look_up(layer_, index), ticket % layer_.heads};
    if (threadIdx.x == kDrawer) shared_.items[taken_ % 2] = item;
    if (item.span.rows == 0) return prefetch_at_once(layer_.next), nullptr;
    const GdnHead at{layer_, item.head};
    if (item.logged() > 0 && is_elected())
      prefetch_to_l2(at.log(item.span.slot, false), item.logged() * sizeof shared_.rest.log[0]);
    Convolver::prefetch(at, item.span.slot, item.position);
    return at.state(item.span.slot);
  }

  __device__ __forceinline__ void request(const float* checkpoint) const {
    if (!checkpoint || !is_elected()) return;
    landed().expect(sizeof shared_.checkpoint);
    copy_bulk_once(shared_address(shared_.checkpoint), checkpoint, sizeof shared_.checkpoint, landed());
  }

  const GdnDecode& layer_;
  StreamShared& shared_;
  unsigned ticket_ = 0;
  int taken_ = 0;
};

// Blocks that stay, for a batch of more items than fit the GPU at once. Those that start early or get more of the
// bandwidth take more items. It needs Hopper's bulk copies.
__global__ void __maxnreg__(128) gdn_stream_kernel(const __grid_constant__ GdnDecode layer, uint64_t* stamp) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<StreamShared*>(memory);
  admit_successor();
  request_norm_scale(layer, shared.rest);
  StreamSource source(layer, shared);
  for (const Item* item; (item = &source.take())->span.rows > 0;) decode(layer, *item, shared.rest, source, stamp);
  await_all_copies();
  if (blockIdx.x == 0 && source.at_first()) await_predecessor(stamp);  // for the stamp
}

}  // namespace

void launch(const GdnDecode& layer, const Queue& queue) {
  if (layer.streaming_blocks > 0)
    return enqueue<gdn_stream_kernel>(queue, {dim3(layer.streaming_blocks), kThreads, sizeof(StreamShared)}, layer);
  dispatch<false, true>(layer.channel_gates != nullptr, [&](auto per_channel) {
    using Memory = Shared<per_channel.value>;
    enqueue<gdn_decode_kernel<Memory>>(
        queue, {dim3(layer.shape.value_heads, layer.sequences), kThreads, sizeof(Memory)}, layer);
  });
}

}  // namespace sluice::cuda
