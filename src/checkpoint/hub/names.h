#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/hub/settings.h"

// Which names are safe, and what a mistyped one may have meant.
namespace sluice::hub {

// Whether `name`, joined to a folder, stays inside it.
bool is_plain_path(const std::string& name);

bool is_id(const std::string& name);

// Of a model's folder in the cache.
std::string folder_name(const std::string& id);

// A suggestion() among the files and folders beside a path that does not exist.
std::string suggest_path(const std::filesystem::path& path);

// A suggestion() among the models in `cache` and, unless offline, those of the same author or name on the hub.
std::string suggest_id(const std::string& id, const std::filesystem::path& cache, const Settings& settings);

}  // namespace sluice::hub
