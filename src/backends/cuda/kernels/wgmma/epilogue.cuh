#pragma once

#include "backends/cuda/kernels/wgmma/loaders.cuh"

// From sums to outputs. The warpgroups finish their features independently, so one can store while another multiplies.
namespace sluice::cuda {

// Where four neighbouring features of any row go.
class Outlet {
 public:
  __device__ __forceinline__ Outlet(const Gemm& gemm, const GemmItem& item, int own_feature)
      : gemm_(gemm), segment_(gemm.segments[item.segment]), feature_(item.first_strip * kStripRows + own_feature) {
    const bool live = own_feature < item.strips * kStripRows && feature_ < segment_.width * (gemm.swiglu ? 2 : 1);
    end_row_ = live ? item.group.first + item.group.count : 0;
    if (live && gemm.output_norm.scaled)
      scale_ = __ldg(reinterpret_cast<const float4*>(gemm.output_norm.scale + feature_));
  }

  __device__ __forceinline__ bool has(int row) const { return row < end_row_; }

  __device__ __forceinline__ uint2 residual(int row) const {
    return gemm_.residual && has(row) ? __ldcg(reinterpret_cast<const uint2*>(gemm_.residual + offset(row))) : uint2{};
  }

  // Writes every `step`th row from `first` on, and gives the sums of squares that their norm needs.
  template <int kRows>
  __device__ __forceinline__ void write(int first, int step, float4 (&x)[kRows], const uint2 (&residuals)[kRows],
                                        float (&squares)[kRows]) const {
    const auto store_rows = [&](auto* start, auto value) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const auto stored = value(x[i]);
        if (has(first + i * step))
          *reinterpret_cast<std::remove_const_t<decltype(stored)>*>(start + offset(first) +
                                                                    i * step * segment_.stride) = stored;
      }
    };
    const auto narrowed = [](float4 y) { return uint2{pack_bf16(y.x, y.y), pack_bf16(y.z, y.w)}; };
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      accumulate(x[i], 1, unpack_bf16(residuals[i]));
      squares[i] = has(first + i * step) ? dot(x[i], x[i]) : 0;
    }
    Bf16* output = reinterpret_cast<Bf16*>(segment_.output);
    if (gemm_.swiglu)
      return store_rows(output - feature_ / 2, [](float4 y) { return pack_bf16(silu(y.x) * y.y, silu(y.z) * y.w); });
    if (segment_.wide) return store_rows(reinterpret_cast<float*>(output), [](float4 y) { return y; });
    store_rows(output, narrowed);
    if (!gemm_.output_norm.scaled) return;
    store_rows(gemm_.output_norm.scaled, [&](float4 y) {
      return narrowed({y.x * scale_.x, y.y * scale_.y, y.z * scale_.z, y.w * scale_.w});
    });
  }

 private:
  __device__ __forceinline__ int64_t offset(int row) const { return int64_t{row} * segment_.stride + feature_; }

  const Gemm& gemm_;
  GemmSegment segment_;
  int feature_;
  int end_row_;
  float4 scale_;
};

// Where a block receives the sums of the others in its cluster.
struct Inbox {
  uint32_t stages;  // it follows them
  Barrier full;
};

template <int kTokens, int kStrips, int kWarpgroups>
class WgmmaEpilogue {
 public:
  using Sums = float[kStrips][kTokens / 8][4];
  static constexpr int kFeatures = 4 * kStrips * kStripRows;  // of a warpgroup
  static constexpr int kItemFeatures = kWarpgroups * kFeatures;

  __device__ __forceinline__ WgmmaEpilogue(const Gemm& gemm, const GemmMaps& maps, const Brief& brief, uint32_t buffers)
      : gemm_(gemm),
        maps_(maps),
        brief_(brief),
        item_(brief.item),
        buffer_(buffers + warpgroup() * wgmma_buffer_bytes(kTokens, kStrips)) {}

  // A large step's residual has left L2 by now.
  __device__ __forceinline__ void prefetch_residual() const {
    if (gemm_.output_norm.scaled && thread_ < item_.strips)
      prefetch_line(gemm_.output_norm.scale + (item_.first_strip + thread_) * kStripRows);
    if (!gemm_.residual || item_.index != kWhole || thread_ >= item_.group.count || item_.strips == 0) return;
    const Bf16* row = gemm_.residual + int64_t{item_.group.first + thread_} * gemm_.segments[0].stride +
                      item_.first_strip * kStripRows;
    for (int strip = 0; strip < item_.strips; strip += 4) prefetch_line(row + strip * kStripRows);
  }

  // `weight_factors` multiply the thread's even and odd feature of each strip.
  __device__ __forceinline__ void store(Sums& sums, const float2 (&weight_factors)[kStrips], const Inbox& inbox) const {
    scale(sums, weight_factors);
    if (item_.index != kWhole) return store_part(sums);
    if (kTokens <= kMostJoinedTokens && gemm_.tiling.joined > 1 && !join_in_cluster(sums, inbox)) return;
    if (gemm_.maps_output(gemm_.segments[item_.segment])) return store_boxes(sums);
    gemm_.residual&& gemm_.segments[0].width % 8 == 0 ? add_to_residual(sums) : store_by_outlet(sums);
  }

  // What a block's Inbox will receive.
  static __device__ __forceinline__ int inbox_bytes(const GemmTiling& tiling) {
    const int joined = tiling.joined;
    const int owned = (kWarpgroups - (blockIdx.x & joined - 1) + joined - 1) >> tiling.team_bits();
    return owned * (joined - 1) * 128 * sizeof(Sums);
  }

  // Whether the parts are so few, and stored so early, that the spare warps can join them while the others multiply.
  static __device__ __forceinline__ bool joins_meanwhile(const Gemm& gemm) {
    constexpr int kMostRounds = 4;
    return kWarpgroups == 4 && gemm.has_one_group() && gemm.maps_input() && gemm.deal.whole_outputs > 0 &&
           gemm.deal.split_outputs * kPartTasks <= kMostRounds * gridDim.x;
  }

  // Called by the multiplying warps of all blocks once they have stored their parts, or `meanwhile` by the spare ones.
  // A warp joins 128 features of kRows rows. The last blocks, which had the least to do, come first.
  static __device__ __forceinline__ void join_parts(const Gemm& gemm, bool meanwhile) {
    constexpr int kRows = kJoinedRows, kBatch = kTokens <= 32 ? 8 : kTokens <= 64 ? 6 : 4;
    const int warps = meanwhile ? 1 : 4 * kWarpgroups;
    const Division division(gemm);
    const int tasks = division.split_outputs * division.team_size() * kPartTasks;
    const int first_task = gridDim.x - 1 - blockIdx.x, own_task = meanwhile ? 0 : warp_index() * gridDim.x;
#pragma unroll 1
    for (int round = 0; first_task + round * gridDim.x * warps < tasks; ++round) {
      const unsigned task = first_task + round * gridDim.x * warps + own_task;
      const int part = task / kPartTasks, output = division.team_of(part), member = division.member_of(part);
      const int token = task % kPartTasks / kRuns * kRows, feature = task % kRuns * 128 + 4 * lane_index();
      GemmItem item = division.locate(division.whole_outputs + min(output, division.split_outputs - 1), member);
      if (task >= tasks) item.strips = 0;
      const Outlet outlet(gemm, item, feature);
      const int row = item.group.first + token, first = division.sharer(output * division.stages());
      const int count = outlet.has(row) ? division.sharer((output + 1) * division.stages() - 1) - first + 1 : 0;
      const float* parts = part_of(gemm, division.place(first, output, member)) + token * kItemFeatures + feature;
      uint2 residuals[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) residuals[i] = outlet.residual(row + i);
      if (round == 0) {
        if (meanwhile || threadIdx.x == 0) await_count(gemm.arrivals, division.sharers * division.team_size());
        if (!meanwhile) synchronise_first<128 * kWarpgroups>();
      }

      float4 totals[kRows] = {};
#pragma unroll 1
      for (int done = 0; done < count; done += kBatch) {
        float4 addends[kBatch * kRows];
#pragma unroll
        for (int i = 0; i < kBatch * kRows; ++i) {
          const float* addend =
              parts + ((done + i / kRows) * division.team_size() * kTokens + i % kRows) * kItemFeatures;
          addends[i] = done + i / kRows < count ? __ldcg(reinterpret_cast<const float4*>(addend)) : float4{};
        }
#pragma unroll
        for (int i = 0; i < kBatch * kRows; ++i) accumulate(totals[i % kRows], 1, addends[i]);
      }
      float squares[kRows];
      outlet.write(row, 1, totals, residuals, squares);
      if (!gemm.output_norm.scaled || item.strips == 0) continue;
      const float sum = lanes_sums<32>(squares);
      if (lane_index() < min(kRows, item.group.count - token)) add_squares(gemm.output_norm, row + lane_index(), sum);
    }
  }

 private:
  static constexpr int kTiles = kTokens / 8;
  static constexpr int kRuns = kItemFeatures / 128, kJoinedRows = kTokens <= 32 ? 1 : kTokens <= 64 ? 2 : 8;
  static constexpr int kPartTasks = kRuns * kTokens / kJoinedRows;

  __device__ __forceinline__ int warpgroup() const { return thread_ / 128; }
  __device__ __forceinline__ int first_token() const { return thread_ % 4 * 2; }
  // Within the warpgroup's, of its first strip.
  __device__ __forceinline__ int own_feature() const {
    return thread_ / 32 % 4 * kStrips * kStripRows + thread_ % 32 / 4 * 2;
  }

  __device__ __forceinline__ void synchronise() const {
    asm volatile("bar.sync %0, 128;" ::"r"(2 + warpgroup()) : "memory");
  }

  static __device__ __forceinline__ float* part_of(const Gemm& gemm, int place) {
    return gemm.parts + int64_t{place} * kTokens * kItemFeatures;
  }

  __device__ __forceinline__ void scale(Sums& sums, const float2 (&weight_factors)[kStrips]) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const float* scales = brief_.row_scales + warpgroup() * kFeatures + own_feature() + strip * kStripRows;
      const float even = scales[0] * weight_factors[strip].x, odd = scales[1] * weight_factors[strip].y;
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) sums[strip][i / 4][i % 4] *= i % 4 < 2 ? even : odd;
    }
    if (!gemm_.input_norm.squares && !gemm_.input_scales) return;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float2 factors = *reinterpret_cast<const float2*>(brief_.factors + 8 * tile + first_token());
#pragma unroll
      for (int i = 0; i < 4 * kStrips; ++i) sums[i / 4][tile][i % 4] *= i % 2 ? factors.y : factors.x;
    }
  }

  // Calls visit(token, feature, even, odd) for the thread's sums of kCount tokens from `first` on. Both count from the
  // thread's first.
  template <int kCount, typename Visit>
  static __device__ __forceinline__ void for_each_pair(const Sums& sums, int first, Visit visit) {
#pragma unroll
    for (int i = 0; i < kCount / 4 * kStrips; ++i) {
      const int strip = i % kStrips, j = i / kStrips % 2, tile = first / 8 + i / kStrips / 2;
      if (tile < kTiles)
        visit(8 * tile - first + j, strip * kStripRows, sums[strip][tile][j], sums[strip][tile][2 + j]);
    }
  }

  __device__ __forceinline__ void store_part(const Sums& sums) const {
    float* part = part_of(gemm_, item_.index) + first_token() * kItemFeatures + warpgroup() * kFeatures + own_feature();
    const int tokens = item_.group.count - first_token();
    for_each_pair<kTokens>(sums, 0, [&](int token, int feature, float even, float odd) {
      if (token < tokens) __stcg(reinterpret_cast<float2*>(part + token * kItemFeatures + feature), float2{even, odd});
    });
  }

  // Warpgroup w's features are finished by block w % joined, to which the others send theirs. True in that block.
  __device__ __forceinline__ bool join_in_cluster(Sums& sums, const Inbox& inbox) const {
    constexpr int kCount = kStrips * kTiles, kBytes = 128 * sizeof(Sums);
    const unsigned joined = gemm_.tiling.joined, member = blockIdx.x & joined - 1, owner = warpgroup() & joined - 1;
    const uint32_t first = inbox.stages + gemm_.tiling.stages * gemm_.tiling.stage_bytes +
                           (warpgroup() >> gemm_.tiling.team_bits()) * (joined - 1) * kBytes + 16 * (thread_ % 128);
    if (member != owner) {
      const uint32_t target = in_block(first + (member - (member > owner)) * kBytes, owner);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        send(target + i * 2048, sums[i / kTiles][i % kTiles], in_block(inbox.full.address, owner));
      return false;
    }
    inbox.full.await(0);
#pragma unroll 1
    for (int other = 0; other < joined - 1; ++other) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float4 x = *at_shared<float4>(first + other * kBytes + i * 2048);
        float(&sum)[4] = sums[i / kTiles][i % kTiles];
        sum[0] += x.x, sum[1] += x.y, sum[2] += x.z, sum[3] += x.w;
      }
    }
    return true;
  }

  // The buffer as swizzled boxes of kRows, at a `token` that counts from the thread's first.
  template <int kRows>
  __device__ __forceinline__ uint32_t in_box(int row_bytes, int token, int byte) const {
    const int offset = (first_token() + token % 8) * row_bytes + byte % kPanelRowBytes;  // the swizzle repeats every 8
    return buffer_ + byte / kPanelRowBytes * kRows * kPanelRowBytes + (offset ^ (offset >> 3 & row_bytes - 16)) +
           token / 8 * 8 * row_bytes;
  }

  template <int kRows>
  __device__ __forceinline__ void lay_out_boxes(const Sums& sums, int first) const {
    for_each_pair<kRows>(sums, first, [&](int token, int feature, float even, float odd) {
      *at_shared<uint32_t>(in_box<kRows>(kPanelRowBytes, token, 2 * (own_feature() + feature))) = pack_bf16(even, odd);
    });
  }

  // The sums pass through boxes, and each thread then finishes eight features of some rows. Registers that the sums
  // leave are filled with later rows of the residual.
  __device__ __forceinline__ void add_to_residual(const Sums& sums) const {
    constexpr int kChunk = std::min(wgmma_box_tokens(kTokens), 64), kLanes = kFeatures / 8;
    constexpr int kRoundTokens = 128 / kLanes, kRounds = kChunk / kRoundTokens, kAllRounds = kTokens / kRoundTokens;
    const Staging& norm = gemm_.output_norm;
    const int own_token = thread_ % 128 / kLanes, lane = thread_ % kLanes, own = warpgroup() * kFeatures + 8 * lane;
    const int feature = item_.first_strip * kStripRows + own, stride = gemm_.segments[0].stride;
    const int first_row = item_.group.first + own_token, rows = item_.group.count - own_token;
    const int live_rows = own < item_.strips * kStripRows && feature < gemm_.segments[0].width ? rows : 0;
    const auto at = [&](const void* array, int round) {
      return static_cast<uint4*>(const_cast<void*>(array)) +
             ((first_row + round * kRoundTokens) * (stride / 8U) + feature / 8U);
    };
    uint4 residuals[kAllRounds];
    const auto request = [&](int first_round, int count) {
#pragma unroll
      for (int i = first_round; i < min(first_round + count, kAllRounds); ++i) {
        residuals[i] = i * kRoundTokens < live_rows ? __ldcg(at(gemm_.residual, i)) : uint4{};
      }
    };
    request(0, kRounds);
    float2 scales[4] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (norm.scaled && live_rows > 0)
        reinterpret_cast<float4*>(scales)[i] = __ldg(reinterpret_cast<const float4*>(norm.scale + feature) + i);
    }

    const uint32_t taken = buffer_ + lane / 8 * kChunk * kPanelRowBytes + panel_offset(own_token, lane % 8);
#pragma unroll
    for (int first = 0; first < kTokens; first += kChunk) {
      if (first >= item_.group.count) break;
      synchronise();
      lay_out_boxes<kChunk>(sums, first);
      synchronise();
      request((2 * first / kChunk + 1) * kRounds, 2 * kRounds);
      float squares[kRounds] = {};
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        const int round = first / kRoundTokens + i;
        if (round >= kAllRounds) break;
        const uint4 addend = *at_shared<uint4>(taken + i * kRoundTokens * kPanelRowBytes);
        uint4 sum, scaled;
        const auto add = [&](uint32_t uint4::*word, float2 scale) {
          const float2 a = unpack_bf16(addend.*word), b = unpack_bf16(residuals[round].*word), x{a.x + b.x, a.y + b.y};
          sum.*word = pack_bf16(x.x, x.y), scaled.*word = pack_bf16(x.x * scale.x, x.y * scale.y);
          squares[i] += x.x * x.x + x.y * x.y;
        };
        add(&uint4::x, scales[0]), add(&uint4::y, scales[1]), add(&uint4::z, scales[2]), add(&uint4::w, scales[3]);
        const bool live = round * kRoundTokens < live_rows;
        store_if(live, at(gemm_.segments[0].output, round), sum);
        store_if(live && norm.scaled, at(norm.scaled, round), scaled);
        if (!live) squares[i] = 0;
      }
      const float total = lanes_sums<kLanes>(squares);
      const int reported = first + lane * kRoundTokens;
      if (norm.scaled && lane < kRounds && reported < rows) add_squares(norm, first_row + reported, total);
    }
  }

  // Swizzled boxes of bf16 are laid out in the buffer, and the copy engine takes them from there.
  __device__ __forceinline__ void store_boxes(const Sums& sums) const {
    constexpr int kChunk = wgmma_box_tokens(kTokens), kBoxBytes = kChunk * kPanelRowBytes;
    if (warpgroup() * kFeatures >= item_.strips * kStripRows) return;
    const int column = item_.first_strip * kStripRows + warpgroup() * kFeatures >> gemm_.swiglu;
    const int box = thread_ % 128 / 32, boxes = gemm_.swiglu ? 1 : kStrips;
#pragma unroll
    for (int first = 0; first < kTokens; first += kChunk) {
      if (first >= item_.group.count) break;
      await_stored_boxes();
      synchronise();
      if (gemm_.swiglu) {
        for_each_pair<kChunk>(sums, first, [&](int token, int feature, float gate, float up) {
          *at_shared<Bf16>(in_box<kChunk>(kFeatures, token, own_feature() + feature)) = narrow(rough_silu(gate) * up);
        });
      } else {
        lay_out_boxes<kChunk>(sums, first);
      }
      GroupCore::see_shared_writes();
      synchronise();
      if (box < boxes && thread_ % 32 == 0) {
        store_box(maps_.outputs[item_.segment], buffer_ + box * kBoxBytes, column + 64 * box, item_.group.first + first,
                  min(item_.group.count - first, kChunk), kChunk);
      }
    }
  }

  // For f32 and odd widths. Rows of f32 are laid out in the buffer, and each thread finishes four features of some of
  // them.
  __device__ __forceinline__ void store_by_outlet(const Sums& sums) const {
    constexpr int kChunk = wgmma_outlet_tokens(kTokens), kRowBytes = 4 * (kFeatures + kSumPadding);
    constexpr int kLanes = kFeatures / 4, kRoundTokens = 128 / kLanes, kRounds = kChunk / kRoundTokens;
    const int own_token = thread_ % 128 / kLanes, lane = thread_ % kLanes;
    const Outlet outlet(gemm_, item_, warpgroup() * kFeatures + 4 * lane);
    const uint32_t laid = buffer_ + first_token() * kRowBytes + 4 * own_feature();
    const uint32_t taken = buffer_ + own_token * kRowBytes + 16 * lane;
    await_stored_boxes();
#pragma unroll 1
    for (int first = 0; first < item_.group.count; first += kChunk) {
      const int row = item_.group.first + first + own_token;
      uint2 residuals[kRounds];
#pragma unroll
      for (int i = 0; i < kRounds; ++i) residuals[i] = outlet.residual(row + i * kRoundTokens);
      synchronise();
#pragma unroll
      for (int chunk = 0; chunk < kTokens; chunk += kChunk) {
        if (chunk != first) continue;
        for_each_pair<kChunk>(sums, chunk, [&](int token, int feature, float even, float odd) {
          *at_shared<float2>(laid + token * kRowBytes + 4 * feature) = {even, odd};
        });
      }
      synchronise();
      float4 totals[kRounds];
#pragma unroll
      for (int i = 0; i < kRounds; ++i) totals[i] = *at_shared<float4>(taken + i * kRoundTokens * kRowBytes);
      float squares[kRounds];
      outlet.write(row, kRoundTokens, totals, residuals, squares);
      if (!gemm_.output_norm.scaled) continue;
      const float sum = lanes_sums<kLanes>(squares);
      const int reported = row + lane % kRounds * kRoundTokens;
      if (lane < kRounds && reported < item_.group.first + item_.group.count)
        add_squares(gemm_.output_norm, reported, sum);
    }
  }

  const unsigned thread_ = fresh_thread_index();
  const Gemm& gemm_;
  const GemmMaps& maps_;
  const Brief& brief_;
  const GemmItem& item_;
  uint32_t buffer_;
};

}  // namespace sluice::cuda
