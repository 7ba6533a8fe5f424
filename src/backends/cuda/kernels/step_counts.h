#pragma once

namespace sluice::cuda {

// How many of each thing a StepView holds.
struct StepCounts {
  int rows = 0;
  int decode_rows = 0;  // they come first
  int decodes = 0;      // sequences
  int readouts = 0;
  int prefills = 0;
  int chunks = 0;
  int query_tiles = 0;
  int pools = 0;
};

}  // namespace sluice::cuda
