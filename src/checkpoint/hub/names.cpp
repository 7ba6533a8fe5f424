#include "checkpoint/hub/names.h"

#include <algorithm>
#include <string_view>

#include "base/json.h"
#include "base/suggestion.h"
#include "checkpoint/hub/http.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFolderPrefix = "models--";

std::vector<std::string> entries_of(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code unreadable;
  for (fs::directory_iterator entry(folder, unreadable); entry != end(entry); entry.increment(unreadable))
    names.push_back(entry->path().filename());
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> cached_ids(const fs::path& cache) {
  std::vector<std::string> ids;
  for (const std::string& folder : entries_of(cache)) {
    if (!folder.starts_with(kFolderPrefix)) continue;
    std::string& id = ids.emplace_back(folder.substr(kFolderPrefix.size()));
    if (const size_t slash = id.find("--"); slash != std::string::npos) id.replace(slash, 2, "/");
  }
  return ids;
}

// Appends the most downloaded first. A mirror may have no search, which is not the user's mistake.
void search(const Settings& settings, const std::string& query, std::vector<std::string>& ids) try {
  Connection connection(settings);
  const Request request{.route = "/api/models?sort=downloads&" + query, .timeout = settings.metadata_timeout};
  for (const Json& model : parse_json(connection.read(request).body, "the hub's answer")) {
    if (is_id(model.at("id"))) ids.push_back(model.at("id"));
  }
} catch (const Error&) {
} catch (const Json::exception&) {
}

}  // namespace

bool is_plain_path(const std::string& name) {
  const std::string framed = "/" + name + "/";
  const auto has = [&](std::string_view part) { return framed.find(part) != std::string::npos; };
  return !has("//") && !has("/./") && !has("/../") && !has("\\") &&
         std::none_of(name.begin(), name.end(), [](unsigned char byte) { return byte < ' ' || byte == 0x7F; });
}

bool is_id(const std::string& name) {
  return is_plain_path(name) && escape_url(name, "/") == name && std::ranges::count(name, '/') <= 1 &&
         name.find('~') == std::string::npos && name.find("--") == std::string::npos && name[0] != '.';
}

std::string folder_name(const std::string& id) {
  std::string folder = std::string(kFolderPrefix) + id;
  if (const size_t slash = folder.find('/'); slash != std::string::npos) folder.replace(slash, 1, "--");
  return folder;
}

std::string suggest_path(const fs::path& path) {
  const fs::path named = path.has_filename() ? path : path.parent_path();
  return suggestion(named.filename().string(), entries_of(named.has_parent_path() ? named.parent_path() : "."));
}

std::string suggest_id(const std::string& id, const fs::path& cache, const Settings& settings) {
  std::vector<std::string> ids = cached_ids(cache);
  if (!settings.offline) {
    const size_t slash = id.find('/');
    if (slash != std::string::npos) search(settings, "limit=1000&author=" + id.substr(0, slash), ids);
    search(settings, "limit=1&search=" + id.substr(slash + 1), ids);
  }
  return suggestion(id, ids);
}

}  // namespace sluice::hub
