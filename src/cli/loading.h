#pragma once

#include <filesystem>
#include <memory>
#include <stdexcept>

#include "chat/text_model.h"
#include "cli/commands.h"
#include "engine/engine.h"

// The one way from flags to a back end, a precision and an engine.
namespace sluice::cli {

// What prepare() throws on meeting a video model. Finding that out beforehand would cost every start a call to the hub.
// It is no Error, so that a download passes it on as it is.
class MakesVideo : public std::runtime_error {
 public:
  MakesVideo() : runtime_error("this model makes video: use `sluice video` or `sluice serve`") {}
};

// `check` is that of HubOptions. Downloads no weights for LoadFormat::dummy.
std::filesystem::path locate(const ModelFlags& flags, decltype(HubOptions::check) check);

// The same, refusing the weights of a model that Sluice cannot run on any machine.
std::filesystem::path model_folder(const ModelFlags& flags);

// The device that the flags choose, for what runs without an engine.
struct OpenDevice {
  std::unique_ptr<Backend> backend;
  Precision precision;
};

OpenDevice open_device(const ModelFlags& flags);

// A model and its back end, before anything is allocated.
struct Prepared {
  std::vector<std::unique_ptr<Backend>> backends;  // one for each replica
  Model model;
  EngineOptions options;
  Precision precision;
  std::unique_ptr<chat::TextModel> text;
};

enum class Purpose {
  text,    // running, with the tokenizer
  tokens,  // running, without
  plan,    // only planning, which needs neither weights nor a GPU
};

// The driver's start, the model's recording and the tokenizer each take a while, so they run side by side.
Prepared prepare(ModelFlags flags, Purpose purpose);

// For a rank other than 0: runs its part of the model until the engine stops.
void follow(const ModelFlags& flags);

// A model that takes requests.
class Loaded {
 public:
  explicit Loaded(const ModelFlags& flags);

  Engine& engine() { return engine_; }
  const chat::TextModel& text() const { return *prepared_.text; }

 private:
  Prepared prepared_;
  Engine engine_;
};

}  // namespace sluice::cli
