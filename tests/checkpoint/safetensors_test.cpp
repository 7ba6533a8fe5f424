#include "checkpoint/safetensors.h"

#include <gtest/gtest.h>

#include <random>

#include "support/failure.h"
#include "support/safetensors_file.h"
#include "support/scratch_folder.h"
#include "tensor/dtype.h"

namespace sluice::test {
namespace {

class Safetensors : public ::testing::Test {
 protected:
  auto mapping() const {
    return [this] { map_safetensors(folder_.path()); };
  }

  ScratchFolder folder_;
  std::string first_ = safetensors_file({{"a", f32_tensor({1, 2}, {1.5F, -2})}, {"b", {"U8", {3}, "xyz"}}});
  std::string second_ = safetensors_file({{"c", f32_tensor({}, {7})}, {"empty", {"BF16", {0, 4}, ""}}});
};

TEST_F(Safetensors, MapsTheShardsOfTheIndexAndNoOthers) {
  folder_.write("model.safetensors-00001-of-00001.safetensors", first_);
  folder_.write("model_mtp.safetensors", second_);
  folder_.write("consolidated.safetensors", first_);
  folder_.write("model.safetensors.index.json",
                "\xEF\xBB\xBF"
                R"({"weight_map": {"c": "model_mtp.safetensors",
      "a": "model.safetensors-00001-of-00001.safetensors"}})");
  const StoredTensors tensors = map_safetensors(folder_.path());
  EXPECT_EQ(tensors.size(), 4);
  EXPECT_EQ(tensors.at("a").shape, (TensorShape{1, 2}));
  EXPECT_EQ(load_float(DType::f32, tensors.at("a").data.get(), 1), -2);
  EXPECT_EQ(load_float(DType::f32, tensors.at("c").data.get(), 0), 7);
}

TEST_F(Safetensors, NamesWhatIsMissing) {
  EXPECT_THAT(mapping(), fails_with("no .safetensors files", "--load-format dummy"));
  folder_.write("model.safetensors.index.json", R"({"weight_map": {"a": "part-2.safetensors"}})");
  EXPECT_THAT(mapping(), fails_with("part-2.safetensors", "download"));
  folder_.write("model.safetensors.index.json", "[]");
  EXPECT_THAT(mapping(), fails_with("no weight_map"));
}

TEST_F(Safetensors, RefusesATensorInTwoFiles) {
  folder_.write("old.safetensors", second_);
  folder_.write("new.safetensors", safetensors_file({{"c", f32_tensor({}, {8})}}));
  EXPECT_THAT(mapping(), fails_with("holds c twice"));
}

TEST_F(Safetensors, RefusesAFileCutAnywhere) {
  for (size_t size = 0; size < first_.size(); ++size) {
    folder_.write("model.safetensors", first_.substr(0, size));
    EXPECT_THAT(mapping(), fails_with("model.safetensors is truncated", "download it again")) << size;
  }
}

TEST_F(Safetensors, RecognisesOtherFilesUnderItsName) {
  folder_.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n");
  EXPECT_THAT(mapping(), fails_with("git lfs pull"));
  folder_.write("model.safetensors", "<!DOCTYPE html><title>Not found</title>");
  EXPECT_THAT(mapping(), fails_with("not a safetensors file"));
}

TEST_F(Safetensors, RefusesAHeaderThatContradictsItself) {
  for (const std::string entry : {
           R"(7)",
           R"({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]})",
           R"({"dtype": "F32", "shape": [-2], "data_offsets": [8, 0]})",
           R"({"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]})",
           R"({"dtype": "F32", "shape": [2], "data_offsets": [0]})",
           R"({"dtype": 32, "shape": [2], "data_offsets": [0, 8]})",
           R"({"dtype": "U8", "shape": [2], "data_offsets": [0, 2]},
              "b": {"dtype": "U8", "shape": [2], "data_offsets": [1, 3]})",
       }) {
    folder_.write("model.safetensors", safetensors_file(R"({"a": )" + entry + "}", "12345678"));
    EXPECT_THAT(mapping(), fails_with("is damaged")) << entry;
  }
}

TEST_F(Safetensors, ADamagedByteGivesAnErrorOrTensorsInsideTheFile) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    std::string file = first_;
    file[random() % file.size()] = "0123456789-,[]{}\"x"[random() % 18];
    folder_.write("model.safetensors", file);
    try {
      for (const auto& entry : map_safetensors(folder_.path())) EXPECT_LE(entry.second.elements, 8 + 3);
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), ::testing::HasSubstr("model.safetensors"));
    }
  }
}

}  // namespace
}  // namespace sluice::test
