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
#include "checkpoint/gguf/releases.h"
#include "checkpoint/hub/download.h"
#include "checkpoint/hub/http.h"
#include "checkpoint/tokenizers/folder.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr std::array kDescriptions{"config.json",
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

// Whether `name`, joined to a folder, stays inside it.
bool is_plain_path(const std::string& name) {
  const std::string framed = "/" + name + "/";
  const auto has = [&](std::string_view part) { return framed.find(part) != std::string::npos; };
  return !has("//") && !has("/./") && !has("/../") && !has("\\") &&
         std::none_of(name.begin(), name.end(), [](unsigned char byte) { return byte < ' ' || byte == 0x7F; });
}

bool is_hub_id(const std::string& model) {
  return is_plain_path(model) && hub::escape_url(model, "/") == model &&
         std::count(model.begin(), model.end(), '/') <= 1 && model.find('~') == std::string::npos &&
         model.find("--") == std::string::npos && model[0] != '.';
}

// sentence-transformers keeps each step after the model in a folder such as 1_Pooling or 2_Dense.
bool is_pooling_file(const std::string& name) {
  const std::string_view rest =
      std::string_view(name).substr(std::min(name.find_first_not_of("0123456789"), name.size()));
  return rest == "_Pooling/config.json" || rest == "_Dense/config.json" || rest == "_Dense/model.safetensors";
}

// The shards that the snapshot's index names, or else the weights among `available`.
Names weight_files(const fs::path& snapshot, const Names& available) {
  Names names;
  if (available.contains(kIndex)) {
    const Json index = read_json(snapshot / kIndex);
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
      : id_(id), tag_(tag), options_(options) {
    const fs::path cache = options.download_dir.empty() ? settings_.cache : options.download_dir;
    std::string folder = "models--" + id;
    if (const size_t slash = folder.find('/'); slash != std::string::npos) folder.replace(slash, 1, "--");
    root_ = cache / folder;
    locks_ = cache / ".locks" / folder;
  }

  fs::path locate() {
    try {
      if (settings_.offline) fail("the cache lacks it and HF_HUB_OFFLINE is set; unset that to download it");
      list();
    } catch (const Error& error) {
      const std::optional<fs::path> snapshot = cached_snapshot();
      if (!snapshot) throw;
      if (!settings_.offline) log::warning("Using the cached copy of {}: {}", id_, error.what());
      return *snapshot;
    }
    return synchronize();
  }

 private:
  fs::path snapshot(const std::string& commit) const { return root_ / "snapshots" / commit; }
  fs::path ref() const { return root_ / "refs" / options_.revision; }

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
    if (!tag_.empty() || !fs::exists(folder / "config.json")) return cached_gguf(folder);
    if (!options_.weights) return folder;
    Names present;
    for (const fs::path& file : fs::directory_iterator(folder)) present.insert(file.filename());
    const Names weights = weight_files(folder, present);
    const auto is_there = [&](const std::string& name) { return fs::exists(folder / name); };
    return !weights.empty() && std::all_of(weights.begin(), weights.end(), is_there) ? std::optional(folder)
                                                                                     : std::nullopt;
  }

  // Asks the hub for the revision's commit and its files.
  void list() {
    constexpr size_t kMostListed = size_t{64} << 20;
    hub::Connection connection(settings_);
    size_t received = 0;
    std::string next_query;
    const auto ask = [&](const std::string& route) {
      std::string body;
      const hub::Request request{.route = format("/api/models/{}/{}", id_, route),
                                 .timeout = settings_.metadata_timeout};
      next_query = connection.get(request, [&](std::string_view bytes) {
        if ((received += bytes.size()) > kMostListed) fail("the hub's list of files is too long");
        body += bytes;
      });
      return parse_json(body, "the hub's answer");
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
    if (!is_plain_path(name)) fail("the file name \"{}\" is not safe", hub::escape_url(name, "/"));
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

  fs::path fetch_gguf(const Names& available) const {
    const std::vector<std::string> parts = gguf::part_names(gguf::choose_release(available, tag_));
    fetch(missing_blobs({parts.begin(), parts.end()}));
    return snapshot(commit_) / parts.front();
  }

  fs::path fetch_folder(const Names& available) const {
    if (!available.contains("config.json"))
      fail("it has no config.json; name a model in the Hugging Face format or GGUF");
    Names descriptions(kDescriptions.begin(), kDescriptions.end());
    if (options_.weights) descriptions.insert(kIndex);
    if (!available.contains("tokenizer.json"))
      descriptions.insert(tokenizers::kOtherFiles.begin(), tokenizers::kOtherFiles.end());
    std::ranges::copy_if(available, std::inserter(descriptions, descriptions.end()), is_pooling_file);
    std::erase_if(descriptions, [&](const std::string& name) { return !available.contains(name); });
    fetch(missing_blobs(descriptions));
    if (options_.weights) {
      const Names weights = weight_files(snapshot(commit_), available);
      if (weights.empty()) fail("it has no .safetensors files; name a release in that format");
      const std::vector<hub::Blob> blobs = missing_blobs(weights);
      if (!blobs.empty()) check();
      fetch(blobs);
    }
    return snapshot(commit_);
  }

  fs::path synchronize() const {
    Names available;
    for (const auto& [name, file] : files_) available.insert(name);
    const bool has_safetensors =
        std::ranges::any_of(available, [](const std::string& name) { return name.ends_with(".safetensors"); });
    const bool is_gguf = !tag_.empty() || (!has_safetensors && std::ranges::any_of(available, gguf::is_model_name));
    fs::path model = is_gguf ? fetch_gguf(available) : fetch_folder(available);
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
  fs::path root_, locks_;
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
  if (lower_case(id).ends_with(".gguf")) fail("there is no file {}", id);
  if (!is_hub_id(id) || !is_plain_path(tag.empty() ? id : tag))
    fail("\"{}\" is neither a folder nor a hub id such as Qwen/Qwen3-0.6B", model);
  if (!is_plain_path(options.revision)) fail("\"{}\" is not a branch, tag or commit", options.revision);
  try {
    return Repository(id, tag, options).locate();
  } catch (const Unwanted& error) {
    fail("the weights of {} were not downloaded: {}", model, error.what());
  } catch (const Error& error) {
    fail("{} is not a folder, and cannot be downloaded: {}", model, error.what());
  } catch (const Json::exception& error) {
    fail("cannot download {}: the hub's answer or the index is malformed: {}", model, error.what());
  } catch (const fs::filesystem_error& error) {
    fail("cannot download {}: {}: {}; set HF_HOME to a folder that you can write to", model, error.path1().string(),
         error.code().message());
  }
}

}  // namespace sluice
