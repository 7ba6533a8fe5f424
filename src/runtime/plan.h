#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tensor/precision.h"

namespace sluice {

// What a plan is made for. A back end rounds a step up to one of a few such buckets.
struct StepShape {
  int decode_rows = 0;   // rows of the sequences that decode, with their drafts
  int prefill_rows = 0;  // rows of all other sequences
  int readouts = 0;
  int context = 0;     // positions before each sequence's first row; it changes byte counts, never kernels
  int draft_rows = 0;  // how many of the decode rows are drafts
  int drafted = 0;     // the most drafts that the drafter makes for one sequence

  int decodes() const { return decode_rows - draft_rows; }  // sequences
  int rows() const { return decode_rows + prefill_rows; }
};

// Bytes that a launch reads or writes of one activation or cache.
struct Traffic {
  Role role = Role::activation;
  DType dtype = DType::f32;
  int64_t bytes = 0;
  bool written = false;

  bool is_state() const { return role == Role::kv_cache || role == Role::conv_state || role == Role::ssm_state; }
};

// One kernel launch on a GPU, or one parallel region on a CPU.
struct Launch {
  std::string kernel;                // such as "gemm_mma[fp8+bf16]"
  std::string label;                 // of its op
  std::vector<std::string> weights;  // names of the matrices it reads; one name stands for all experts
  int64_t weight_bytes = 0;          // as the checkpoint stores them; for experts, the mean under uniform routing
  std::vector<Traffic> traffic;
  double flops = 0;

  int64_t bytes() const {
    int64_t total = weight_bytes;
    for (const Traffic& part : traffic) total += part.bytes;
    return total;
  }
};

// The visible part of a back end's plan. It is built together with the part that runs, so the two cannot disagree.
struct Plan {
  StepShape shape;
  Precision precision;
  std::vector<Launch> launches;
  int64_t arena_bytes = 0;
};

}  // namespace sluice
