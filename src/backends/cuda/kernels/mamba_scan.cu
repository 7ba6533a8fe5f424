#include "backends/cuda/kernels/mamba.cuh"

// Mamba-2 in chunks of 64 rows (Dao and Gu, arXiv 2405.21060, section 6). With t the steps, G the log decay summed from
// the chunk's start, and D[i][j] = t_j exp(G_i - G_j) for j <= i:
//
//   O = diag(exp G) Q S^T + (D * Q K^T + skip I) V      S = exp(G_last) S + V^T diag(D[last]) K
//
// A block carries 64 values of one head's state through a sequence, each warp 16 by all keys. As in the delta net's
// scan the products are transposed, so that the state never leaves the registers.
namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kPanelBytes = kChunkRows * kPanelRowBytes;

template <int kKeyPanels>
struct ChunkPanels {
  std::byte queries[kKeyPanels][kPanelBytes], keys[kKeyPanels][kPanelBytes];
  std::byte values[kPanelBytes];
  std::byte mixer[kPanelBytes];
  float steps[kChunkRows], log2_decays[kChunkRows];
};

template <int kKeyPanels>
class Scan {
 public:
  __device__ __forceinline__ Scan(const Mamba& layer, std::byte* shared)
      : shape_(layer.shape),
        at_{layer, static_cast<int>(blockIdx.y)},
        sequence_(load_struct(layer.step.prefills + blockIdx.z)),
        chunk_(*reinterpret_cast<ChunkPanels<kKeyPanels>*>(shared)),
        warp_(warp_index()) {}

  __device__ __forceinline__ void run(uint64_t* stamp) {
    restore_state();
    await_predecessor(stamp);
#pragma unroll 1
    for (int done = 0; done < sequence_.rows; done += kChunkRows) {
      const int first_row = sequence_.first_row + done, rows = sequence_.rows - done;
      fetch(first_row, rows);
      __syncthreads();
      mix();
      __syncthreads();
      advance(first_row, rows);
      __syncthreads();
    }
    for_each_state_pair([&](float& even, float& odd, int value, int key) { *stored_pair(value, key) = {even, odd}; });
  }

 private:
  static constexpr int kSteps = 4 * kKeyPanels;

  static __device__ __forceinline__ int g() { return lane_index() / 4; }
  static __device__ __forceinline__ int t() { return lane_index() % 4; }
  __device__ __forceinline__ int value(int half) const { return 64 * blockIdx.x + 16 * warp_ + 8 * half + g(); }

  template <typename Visit>
  __device__ __forceinline__ void for_each_state_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      if (value(i % 2) < shape_.value_dim && i / 2 * 8 < shape_.key_dim)
        visit(state_[i / 2][i % 2 * 2], state_[i / 2][i % 2 * 2 + 1], value(i % 2), i / 2 * 8 + 2 * t());
    }
  }

  __device__ __forceinline__ float2* stored_pair(int value, int key) const {
    return reinterpret_cast<float2*>(at_.state(sequence_.slot) + value * shape_.key_dim + key);
  }

  __device__ __forceinline__ void restore_state() {
    const int folded = __ldcg(&at_.layer.step.runs[sequence_.slot].folded);
    for_each_state_pair([&](float& even, float& odd, int value, int key) {
      const float2 pair = folded > 0 ? __ldcg(stored_pair(value, key)) : float2{};
      even = pair.x, odd = pair.y;
    });
#pragma unroll 1
    for (int j = 0; j < sequence_.position - folded; ++j) {
      const float *keys = at_.log(sequence_.slot) + j * shape_.log_floats(), *values = keys + shape_.key_dim;
      const float decay = values[shape_.value_dim];
      for_each_state_pair([&](float& even, float& odd, int value, int key) {
        even = even * decay + values[value] * keys[key];
        odd = odd * decay + values[value] * keys[key + 1];
      });
    }
  }

  // Of the `rows` that are left. What lies past them or past a head's end is zero, and so is a step there.
  __device__ __forceinline__ void fetch(int first_row, int rows) const {
    const auto copy = [&](std::byte* panel, const Bf16* source, int columns) {
      const int piece = threadIdx.x % 8;
#pragma unroll
      for (int round = 0; round < 4; ++round) {
        const int row = 16 * round + threadIdx.x / 8;
        const bool live = row < rows && 8 * piece < columns;
        const Bf16* own = live ? source + row * shape_.channels() + 8 * piece : at_.layer.convolved;
        copy_async(shared_address(panel) + panel_offset(row, piece), own, live);
        if (live && piece == 0 && row + kChunkRows < rows) prefetch_line(own + kChunkRows * shape_.channels());
      }
    };
#pragma unroll
    for (int panel = 0; panel < kKeyPanels; ++panel) {
      copy(chunk_.queries[panel], at_.query(first_row) + 64 * panel, shape_.key_dim - 64 * panel);
      copy(chunk_.keys[panel], at_.key(first_row) + 64 * panel, shape_.key_dim - 64 * panel);
    }
    copy(chunk_.values, at_.value(first_row) + 64 * blockIdx.x, shape_.value_dim - 64 * blockIdx.x);
    if (warp_ == 0) sum_decays(first_row, rows);
    await_all_copies();
  }

  __device__ __forceinline__ void sum_decays(int first_row, int rows) const {
    float steps[2], before = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = 32 * half + lane_index();
      chunk_.steps[row] = steps[half] = row < rows ? at_.step(first_row + row) : 0;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = at_.log2_decay(steps[half]);
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
        if (lane_index() >= distance) sum += earlier;
      }
      chunk_.log2_decays[32 * half + lane_index()] = sum += before;
      before = __shfl_sync(kAllLanes, sum, 31);
    }
  }

  // D[row][column]
  __device__ __forceinline__ float weight(int row, int column) const {
    return column <= row ? chunk_.steps[column] * fast_exp2(chunk_.log2_decays[row] - chunk_.log2_decays[column]) : 0;
  }

  // The warp's 16 rows of what multiplies V.
  __device__ __forceinline__ void mix() const {
    const float skip = __ldg(at_.layer.skip + at_.head);
    float products[8][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      WarpCore::multiply_panels(products, shared_address(chunk_.queries[step / 4]),
                                shared_address(chunk_.keys[step / 4]), step % 4);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = 16 * warp_ + i % 2 * 8 + g();
      const auto entry = [&](int odd) {
        const int column = i / 2 * 8 + 2 * t() + odd;
        return products[i / 2][i % 2 * 2 + odd] * weight(row, column) + (row == column ? skip : 0);
      };
      *reinterpret_cast<uint32_t*>(chunk_.mixer + panel_offset(row, i / 2) + 4 * t()) = pack_bf16(entry(0), entry(1));
    }
  }

  __device__ __forceinline__ void advance(int first_row, int rows) {
    const auto row_of = [](int i) { return i / 4 * 8 + 2 * t() + i % 2; };  // of an element of `outputs`
    float outputs[8][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Fragment state;
      to_fragment(state, state_[2 * step], state_[2 * step + 1]);
      WarpCore::multiply<8>(outputs, state, shared_address(chunk_.queries[step / 4]), step % 4);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) outputs[i / 4][i % 4] *= fast_exp2(chunk_.log2_decays[row_of(i)]);
    const float chunk_decay = fast_exp2(chunk_.log2_decays[kChunkRows - 1]);
#pragma unroll
    for (int i = 0; i < 8 * kSteps; ++i) state_[i / 4][i % 4] *= chunk_decay;

    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      Fragment values;
      load_matrices<true>(values, shared_address(chunk_.values) +
                                      panel_offset(16 * step + lane / 16 * 8 + lane % 8, 2 * warp_ + lane / 8 % 2));
      WarpCore::multiply<8>(outputs, values, shared_address(chunk_.mixer), step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = 16 * step + i / 2 * 8 + 2 * t();
        const float2 pair = unpack_bf16(values[i]);
        values[i] = pack_bf16(pair.x * weight(kChunkRows - 1, row), pair.y * weight(kChunkRows - 1, row + 1));
      }
      WarpCore::multiply_rows<2 * kSteps>(state_, values, shared_address(chunk_.keys), step);
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      if (row_of(i) < rows && value(i / 2 % 2) < shape_.value_dim)
        at_.store(first_row + row_of(i), value(i / 2 % 2), outputs[i / 4][i % 4]);
    }
  }

  const MambaShape& shape_;
  MambaHead at_;
  RowSpan sequence_;
  ChunkPanels<kKeyPanels>& chunk_;
  int warp_;
  float state_[2 * kSteps][4] = {};
};

template <int kKeyPanels>
__global__ void __launch_bounds__(kThreads) scan_kernel(const __grid_constant__ Mamba layer, uint64_t* stamp) {
  extern __shared__ __align__(1024) std::byte shared[];
  Scan<kKeyPanels>(layer, shared).run(stamp);
}

}  // namespace

void launch_mamba_scan(const Mamba& layer, const Queue& queue) {
  const dim3 blocks(ceil_div(layer.shape.value_dim, 64), layer.shape.value_heads, queue.counts.prefills);
  dispatch<2, 4>(ceil_div(layer.shape.key_dim, 128) * 2, [&](auto panels) {
    enqueue<scan_kernel<panels.value>>(queue, {blocks, kThreads, sizeof(ChunkPanels<panels.value>)}, layer);
  });
}

}  // namespace sluice::cuda
