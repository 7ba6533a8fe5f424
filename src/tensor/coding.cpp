#include "tensor/unpack.h"

namespace sluice {

// The copy tells the compiler that writing bytes cannot change the view.
[[gnu::flatten]] void unpack_chunks(const MatrixView& matrix, int row, int first_chunk, int count, Chunk* chunks) {
  const MatrixView view = matrix;
  unpack::chunks_at(chunks, view, row, first_chunk, count);
}

}  // namespace sluice
