// The input is a config.json, a zero byte, and a safetensors file with the module m.
#include "checkpoint/checkpoint.h"
#include "target.h"
#include "tensor/rows.h"

void sluice::fuzz::run(std::string_view input) {
  const size_t end = input.find('\0');
  file_with("config.json", input.substr(0, end));
  const ModelFiles files(file_with("model.safetensors", input.substr(end + 1)).parent_path());
  const auto checkpoint = open_checkpoint(files, files.config(), {});
  const Matrix matrix = checkpoint->matrix("m", {.rows = 16, .cols = 64});
  for (int row = 0; row < matrix.rows; ++row) dense_row(matrix, row);
  checkpoint->finish();
}
