#include "checkpoint/hub.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <optional>
#include <set>

#include "base/ascii.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "checkpoint/gguf/projector.h"
#include "checkpoint/gguf/releases.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/hub/http.h"
#include "checkpoint/hub/names.h"
#include "checkpoint/tokenizers/folder.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr std::array kIndexes{"model.safetensors.index.json", "diffusion_pytorch_model.safetensors.index.json"};
constexpr std::array kPipelineIndexes{"modular_model_index.json", "model_index.json"};
constexpr std::array kDescriptions{"config.json",
                                   "scheduler_config.json",
                                   "generation_config.json",
                                   "hf_quant_config.json",
                                   "tokenizer.json",
                                   "tokenizer_config.json",
                                   "special_tokens_map.json",
                                   "chat_template.jinja",
                                   "chat_template.json",
                                   "additional_chat_templates/tool_use.jinja",
                                   "preprocessor_config.json",
                                   "processor_config.json",
                                   "modules.json",
                                   "sentence_bert_config.json",
                                   "config_sentence_transformers.json"};

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

// sentence-transformers keeps each step after the model in a folder such as 1_Pooling or 2_Dense.
bool is_pooling_file(const std::string& name) {
  const std::string_view rest =
      std::string_view(name).substr(std::min(name.find_first_not_of("0123456789"), name.size()));
  return rest == "_Pooling/config.json" || rest == "_Dense/config.json" || rest == "_Dense/model.safetensors";
}

// The shards that the folder's index names, or else the weights among `available`.
Names weight_files(const fs::path& folder, const Names& available) {
  Names names;
  for (const char* name : kIndexes) {
    if (!available.contains(name)) continue;
    const Json index = read_json(folder / name);
    for (const Json& shard : index.at("weight_map")) names.insert(shard.get<std::string>());
    return names;
  }
  for (const std::string& name : available) {
    // Mistral's repositories hold every weight a second time, "consolidated".
    if (name.ends_with(".safetensors") && name.find('/') == std::string::npos && !name.starts_with("consolidated"))
      names.insert(name);
  }
  return names;
}

bool has_all_weights(const fs::path& folder) {
  Names present;
  for (const fs::path& file : fs::directory_iterator(folder)) present.insert(file.filename());
  const Names weights = weight_files(folder, present);
  return !weights.empty() &&
         std::ranges::all_of(weights, [&](const std::string& name) { return exists(folder / name); });
}

// What is needed of `available` besides the weights.
Names description_files(const Names& available, bool with_index) {
  Names names(kDescriptions.begin(), kDescriptions.end());
  if (with_index) names.insert(kIndexes.begin(), kIndexes.end());
  if (!available.contains("tokenizer.json"))
    names.insert(tokenizers::kOtherFiles.begin(), tokenizers::kOtherFiles.end());
  std::ranges::copy_if(available, std::inserter(names, names.end()), is_pooling_file);
  std::erase_if(names, [&](const std::string& name) { return !available.contains(name); });
  return names;
}

// The GGUF files in a folder, and in the subfolders where split ones usually lie.
Names gguf_files(const fs::path& folder) {
  Names names;
  std::error_code unreadable;
  for (fs::recursive_directory_iterator file(folder, fs::directory_options::skip_permission_denied, unreadable);
       file != end(file); file.increment(unreadable)) {
    if (file.depth() > 0) file.disable_recursion_pending();
    if (gguf::is_model_name(file->path())) names.insert(file->path().lexically_relative(folder));
  }
  return names;
}

fs::path locate_in_folder(const fs::path& folder, const std::string& tag) {
  if (tag.empty() && fs::exists(folder / "config.json")) return folder;
  const Names names = gguf_files(folder);
  try {
    return tag.empty() && names.empty() ? folder : folder / gguf::choose_release(names, tag);
  } catch (const Error& error) {
    fail("{}: {}", folder.string(), error.what());
  }
}

// Replaces `path` in one step with what `create` makes at a temporary path.
template <typename Create>
void publish(const fs::path& path, Create create) {
  fs::create_directories(path.parent_path());
  const fs::path temporary = path.parent_path() / format(".{}.{}", path.filename().string(), gettid());
  fs::remove(temporary);
  create(temporary);
  fs::rename(temporary, path);
}

// HubOptions::check has refused the model.
class Unwanted : public Error {
 public:
  using Error::Error;
};

// A model on the hub, and its folder in the cache.
class Repository {
 public:
  Repository(const std::string& id, const std::string& tag, const HubOptions& options)
      : id_(id),
        tag_(tag),
        options_(options),
        cache_(options.download_dir.empty() ? settings_.cache : options.download_dir),
        root_(cache_ / hub::folder_name(id)),
        locks_(cache_ / ".locks" / hub::folder_name(id)) {}

  fs::path locate() {
    try {
      if (settings_.offline) {
        throw hub::HttpError("the cache lacks it and HF_HUB_OFFLINE is set; unset that to download it",
                             hub::HttpError::Kind::unknown);
      }
      list();
    } catch (const Error& error) {
      const std::optional<fs::path> snapshot = cached_snapshot();
      if (!snapshot) fail("{}{}", error.what(), suggestion_after(error));
      if (!settings_.offline) log::warning("Using the cached copy of {}: {}", id_, error.what());
      return *snapshot;
    }
    return synchronize();
  }

 private:
  fs::path snapshot(const std::string& commit) const { return root_ / "snapshots" / commit; }
  fs::path ref() const { return root_ / "refs" / options_.revision; }

  bool names_safetensors() const { return tag_.ends_with(".safetensors"); }

  std::string suggestion_after(const Error& error) const {
    const auto* refusal = dynamic_cast<const hub::HttpError*>(&error);
    const std::string path = hub::suggest_path(id_);
    const bool unknown = refusal != nullptr && refusal->kind() == hub::HttpError::Kind::unknown && !exists(root_);
    return path.empty() && unknown ? hub::suggest_id(id_, cache_, settings_) : path;
  }

  // The folders with a model each, as prefixes of file names: the top one, or a pipeline's parts.
  template <typename Has>
  std::vector<HubOptions::Part> folders(Has has) const {
    if (options_.parts.empty() || std::ranges::none_of(kPipelineIndexes, has)) return {{"", options_.weights}};
    std::vector<HubOptions::Part> parts;
    for (const auto& [folder, weights] : options_.parts) parts.push_back({folder + "/", weights && options_.weights});
    return parts;
  }

  std::string cached_commit() const {
    constexpr size_t kCommitDigits = 40;
    if (is_hex(options_.revision, kCommitDigits)) return options_.revision;
    return fs::is_regular_file(ref()) ? read_text(ref()).substr(0, kCommitDigits) : "";
  }

  std::optional<fs::path> cached_gguf(const fs::path& folder) const try {
    const std::string first = gguf::choose_release(cached_commit().empty() ? Names() : gguf_files(folder), tag_);
    const auto is_there = [&](const std::string& name) { return fs::exists(folder / name); };
    return std::ranges::all_of(gguf::part_names(first), is_there) ? std::optional(folder / first) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }

  std::optional<fs::path> cached_snapshot() const {
    const fs::path folder = snapshot(cached_commit());
    const auto has = [&](const std::string& name) { return fs::exists(folder / name); };
    if (names_safetensors()) return has(tag_) ? std::optional(folder / tag_) : std::nullopt;
    std::vector<HubOptions::Part> models = folders(has);
    std::erase_if(models, [&](const HubOptions::Part& part) { return !has(part.folder + "config.json"); });
    if (!tag_.empty() || models.empty()) return cached_gguf(folder);
    const auto is_whole = [&](const HubOptions::Part& part) {
      return !part.weights || has_all_weights(folder / part.folder);
    };
    return std::ranges::all_of(models, is_whole) ? std::optional(folder) : std::nullopt;
  }

  // Asks the hub for the revision's commit and its files.
  void list() {
    constexpr size_t kMostListed = size_t{64} << 20;
    hub::Connection connection(settings_);
    const bool patient = !fs::exists(ref()) || !cached_snapshot();
    size_t received = 0;
    std::string next_query;
    const auto ask = [&](const std::string& route) {
      const hub::Page page = connection.read({.route = format("/api/models/{}/{}", id_, route),
                                              .timeout = settings_.metadata_timeout,
                                              .patient = patient});
      if ((received += page.body.size()) > kMostListed) fail("the hub's list of files is too long");
      next_query = page.next_query;
      return parse_json(page.body, "the hub's answer");
    };
    commit_ = ask("revision/" + hub::escape_url(options_.revision)).at("sha");
    if (!is_hex(commit_, 40)) fail("the hub names a commit that is no hash");
    for (next_query = "?recursive=true"; !next_query.empty();) {
      for (const Json& entry : ask(format("tree/{}{}", commit_, next_query))) {
        if (entry.at("type") == "file") files_[entry.at("path")] = entry.value("lfs", entry);
      }
    }
  }

  hub::Blob blob_of(const std::string& name) const {
    constexpr int64_t kLargestFile = int64_t{1} << 42;
    if (!hub::is_plain_path(name)) fail("the file name \"{}\" is not safe", hub::escape_url(name, "/"));
    const auto file = files_.find(name);
    if (file == files_.end()) fail("the model needs {}, which the repository lacks", name);
    const std::string hash = file->second.at("oid");
    const int64_t size = file->second.at("size");
    if (!(is_hex(hash, 40) || is_hex(hash, 64)) || size < 0 || size > kLargestFile) {
      fail("the hub gives no valid hash and size for {}; if the model is gated, accept its terms and set HF_TOKEN",
           name);
    }
    return {.name = name,
            .route = format("/{}/resolve/{}/{}", id_, commit_, hub::escape_url(name, "/")),
            .size = size,
            .hash = hash,
            .path = root_ / "blobs" / hash,
            .lock = locks_ / (hash + ".lock")};
  }

  // Those that the snapshot lacks.
  std::vector<hub::Blob> missing_blobs(const Names& names) const {
    std::vector<hub::Blob> blobs;
    for (const std::string& name : names) {
      hub::Blob blob = blob_of(name);
      std::error_code missing;
      if (fs::file_size(snapshot(commit_) / name, missing) != static_cast<uintmax_t>(blob.size))
        blobs.push_back(std::move(blob));
    }
    return blobs;
  }

  // Brings files into the snapshot, as links to their blobs.
  void fetch(const std::vector<hub::Blob>& blobs) const {
    hub::download(settings_, blobs);
    for (const hub::Blob& blob : blobs) {
      publish(snapshot(commit_) / blob.name, [&](const fs::path& link) {
        fs::create_symlink(blob.path.lexically_relative(link.parent_path()), link);
      });
    }
  }

  void check() const {
    try {
      if (options_.check) options_.check(snapshot(commit_));
    } catch (const Error& error) {
      throw Unwanted(error.what());
    }
  }

  // Without `prefix`.
  Names files_under(const std::string& prefix) const {
    Names names;
    for (const auto& [name, file] : files_) {
      if (name.starts_with(prefix)) names.insert(name.substr(prefix.size()));
    }
    return names;
  }

  // Returns the first.
  fs::path fetch_files(const std::vector<std::string>& names) const {
    fetch(missing_blobs({names.begin(), names.end()}));
    return snapshot(commit_) / names.front();
  }

  fs::path fetch_gguf(const Names& available) const {
    fs::path model = fetch_files(gguf::part_names(gguf::choose_release(available, tag_)));
    const std::vector<std::string> projectors = gguf::projector_names(available);
    if (options_.weights && !projectors.empty() && gguf::takes_projector(model)) fetch_files({projectors.front()});
    return model;
  }

  fs::path fetch_folders() const {
    const auto has = [&](const std::string& name) { return files_.contains(name); };
    const std::vector<HubOptions::Part> parts = folders(has);
    const auto is_model = [&](const HubOptions::Part& part) { return has(part.folder + "config.json"); };
    if (std::ranges::none_of(parts, is_model))
      fail("it has no config.json; name a model in the Hugging Face format or GGUF");

    Names descriptions;
    std::ranges::copy_if(kPipelineIndexes, std::inserter(descriptions, descriptions.end()), has);
    for (const auto& [folder, weights] : parts) {
      for (const std::string& name : description_files(files_under(folder), weights))
        descriptions.insert(folder + name);
    }
    fetch(missing_blobs(descriptions));

    Names weights;
    for (const HubOptions::Part& part : parts) {
      if (!part.weights || !is_model(part)) continue;
      const Names names = weight_files(snapshot(commit_) / part.folder, files_under(part.folder));
      if (names.empty())
        fail("it has no .safetensors files{}; name a release in that format",
             part.folder.empty() ? "" : " in " + part.folder);
      for (const std::string& name : names) weights.insert(part.folder + name);
    }
    const std::vector<hub::Blob> blobs = missing_blobs(weights);
    if (!blobs.empty()) check();
    fetch(blobs);
    return snapshot(commit_);
  }

  fs::path fetch_model() const {
    if (names_safetensors()) return fetch_files({tag_});
    const Names available = files_under("");
    const bool has_safetensors =
        std::ranges::any_of(available, [](const std::string& name) { return name.ends_with(".safetensors"); });
    const bool is_gguf = !tag_.empty() || (!has_safetensors && std::ranges::any_of(available, gguf::is_model_name));
    return is_gguf ? fetch_gguf(available) : fetch_folders();
  }

  fs::path synchronize() const {
    fs::path model = fetch_model();
    // Last, so that an interrupted update leaves the previous snapshot in use offline.
    if (cached_commit() != commit_) {
      publish(ref(), [&](const fs::path& file) {
        if (!(std::ofstream(file) << commit_ << std::flush)) fail("cannot write {}", file.string());
      });
    }
    return model;
  }

  const hub::Settings settings_ = hub::Settings::from_environment();
  const std::string& id_;
  const std::string& tag_;
  const HubOptions& options_;
  const fs::path cache_, root_, locks_;
  std::string commit_;
  std::map<std::string, Json> files_;  // each with "oid" and "size"
};

}  // namespace

fs::path locate_model(const std::string& model, const HubOptions& options) {
  std::error_code ignored;
  if (fs::is_directory(model, ignored)) return locate_in_folder(model, "");
  if (fs::exists(model, ignored)) return model;
  const size_t colon = model.rfind(':');
  const std::string id = model.substr(0, colon);
  const std::string tag = colon == std::string::npos ? "" : model.substr(colon + 1);
  if (fs::is_directory(id, ignored)) return locate_in_folder(id, tag);
  if (lower_case(id).ends_with(".gguf")) fail("there is no file {}{}", id, hub::suggest_path(id));
  if (!hub::is_id(id) || !hub::is_plain_path(tag.empty() ? id : tag))
    fail("\"{}\" is neither a folder nor a hub id such as Qwen/Qwen3-0.6B{}", model, hub::suggest_path(id));
  if (!hub::is_plain_path(options.revision)) fail("\"{}\" is not a branch, tag or commit", options.revision);
  try {
    return Repository(id, tag, options).locate();
  } catch (const Unwanted& error) {
    fail("the weights of {} were not downloaded: {}", model, error.what());
  } catch (const Error& error) {
    fail("{} is not a folder, and cannot be downloaded: {}", model, error.what());
  } catch (const Json::exception& error) {
    fail("cannot download {}: the hub's answer or the index is malformed: {}", model, error.what());
  } catch (const fs::filesystem_error& error) {
    fail("cannot download {}: {}: {}; make room there, or set HF_HOME to another folder", model, error.path1().string(),
         error.code().message());
  }
}

}  // namespace sluice
