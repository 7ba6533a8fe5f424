#include "backends/cuda/kernels/gdn_chunks.cuh"
#include "backends/cuda/kernels/round.cuh"
#include "backends/cuda/kernels/step_view.cuh"

// The last pass of the chunked delta rule. It goes by whole rows, so that it can round them for an FP8 GEMM.
namespace sluice::cuda {
namespace {

constexpr int kHeadLanes = kGdnDim / 8;

template <bool kWide>
struct Eight {
  uint4 words[kWide ? 2 : 1] = {};

  __device__ __forceinline__ void load(const std::byte* array, int64_t index) {
#pragma unroll
    for (int i = 0; i < 1 + kWide; ++i)
      words[i] = __ldcg(reinterpret_cast<const uint4*>(array + index * (kWide ? 4 : 2)) + i);
  }

  __device__ __forceinline__ float4 half(int which) const {
    if constexpr (kWide) return load_unaligned<float4>(&words[which]);
    return unpack_bf16(which == 0 ? uint2{words[0].x, words[0].y} : uint2{words[0].z, words[0].w});
  }
};

template <bool kWide>
__device__ __forceinline__ void normalise(const GdnPrefill& layer, RowToRound& row) {
  const int width = layer.shape.value_heads * kGdnDim;
  const int64_t start = int64_t{row.row()} * width;
  Eight<kWide> x[RowToRound::kEights], z[RowToRound::kEights];
#pragma unroll
  for (int i = 0; i < RowToRound::kEights; ++i) {
    if (row.column(i) < width)
      x[i].load(layer.recurrence, start + row.column(i)), z[i].load(layer.z, start + row.column(i));
  }
  const float* scale = layer.norm + 8 * (threadIdx.x % kHeadLanes);
#pragma unroll
  for (int i = 0; i < RowToRound::kEights; ++i) {
    float4 low = x[i].half(0), high = x[i].half(1);
    const float factor = rsqrtf(lanes_sum<1, kHeadLanes>(dot(low, low) + dot(high, high)) / kGdnDim + layer.eps);
    low = low * factor * output_gate(layer, load_four(scale), z[i].half(0));
    high = high * factor * output_gate(layer, load_four(scale + 4), z[i].half(1));
    row.eights[i] = {pack_bf16(low.x, low.y), pack_bf16(low.z, low.w), pack_bf16(high.x, high.y),
                     pack_bf16(high.z, high.w)};
    if (row.column(i) < width && (layer.rounded.output == nullptr || layer.has_other_readers))
      *reinterpret_cast<uint4*>(layer.output + start + row.column(i)) = row.eights[i];
  }
}

// Keeps a sequence's last inputs, which the other passes could not overwrite while reading them.
__device__ __forceinline__ void remember(const GdnPrefill& layer, int index) {
  const Row row = load_struct(layer.step.rows + index);
  if (row.offset < __ldcg(&layer.step.runs[row.slot].kept) - (kGdnConvWidth - 1)) return;
  const int channels = layer.shape.channels();
  auto* history = reinterpret_cast<uint4*>(history_row(layer, row.slot, position_of(layer.step, row)));
  for (int i = threadIdx.x; i < channels / 8; i += blockDim.x)
    history[i] = __ldcg(reinterpret_cast<const uint4*>(layer.qkv + int64_t{index} * channels) + i);
}

template <bool kWide>
__global__ void __launch_bounds__(1024) gated_norm_kernel(const __grid_constant__ GdnPrefill layer, uint64_t* stamp) {
  RowToRound row;
  const bool decodes = row.row() < __ldcg(&layer.step.counts->decode_rows);
  const bool prefills = !decodes && row.row() < __ldcg(&layer.step.counts->rows);
  await_predecessor(stamp);
  if (prefills) normalise<kWide>(layer, row);
  if (layer.rounded.output) {
    if (decodes) row.load(layer.output, layer.rounded.width);
    row.round(layer.rounded);
  }
  if (prefills) remember(layer, row.row());
}

}  // namespace

void launch_gdn_norm(const GdnPrefill& layer, const Queue& queue) {
  const Grid grid =
      RowToRound::grid(std::max(queue.counts.rows, layer.rounded.rows), layer.shape.value_heads * kGdnDim);
  dispatch<false, true>(layer.wide, [&](auto wide) { enqueue<gated_norm_kernel<wide.value>>(queue, grid, layer); });
}

}  // namespace sluice::cuda
