// The input is a GGUF file, which is loaded as a model and read whole.
#include "checkpoint/model_files.h"
#include "models/model.h"
#include "runtime/traffic.h"
#include "target.h"
#include "tensor/rows.h"

void sluice::fuzz::run(std::string_view input) {
  const std::filesystem::path path = file_with("model.gguf", input);
  const ModelFiles files(path);
  for (const char* name : {"generation_config.json", "tokenizer_config.json", "tokenizer.json"}) {
    if (files.has(name)) files.read(name);
  }
  const Model model = load_model(path, LoadFormat::safetensors);
  for (const Op& op : model.program.ops) {
    for (const Matrix* matrix : matrices_of(op)) {
      for (int row = 0; row < matrix->rows; ++row) dense_row(*matrix, row);
    }
  }
}
