#include "checkpoint/hub/download.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <future>
#include <optional>
#include <thread>

#include "base/file.h"
#include "base/log.h"
#include "base/progress.h"
#include "checkpoint/hub/http.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t kWorkers = 8;
constexpr int kTriesWithoutProgress = 5;

// A file opened for appending.
class File {
 public:
  explicit File(fs::path path) : path_(std::move(path)) {
    fs::create_directories(path_.parent_path());
    descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    check(descriptor_ >= 0);
  }
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(descriptor_); }

  void append(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
      check(written >= 0);
      bytes.remove_prefix(written);
    }
  }

  // Holds until the file is closed. False if the previous holder removed the file, which voids the lock.
  bool lock(std::string_view purpose) const {
    if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
      log::info("Waiting for another download of {}", purpose);
      check(flock(descriptor_, LOCK_EX) == 0);
    }
    struct stat status {};
    check(fstat(descriptor_, &status) == 0);
    return status.st_nlink > 0;
  }

 private:
  void check(bool succeeded) const {
    if (!succeeded) throw fs::filesystem_error("cannot write", path_, {errno, std::generic_category()});
  }

  fs::path path_;
  int descriptor_;
};

class Digest {
 public:
  explicit Digest(const Blob& blob) {
    const bool is_git_blob = blob.hash.size() == 40;
    if (EVP_DigestInit_ex(context_.get(), is_git_blob ? EVP_sha1() : EVP_sha256(), nullptr) != 1) {
      fail("OpenSSL refuses the hash that checks {}", blob.name);
    }
    if (is_git_blob) add(format("blob {}", blob.size) + '\0');
  }

  void add(std::string_view bytes) { EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()); }

  std::string hex() {
    std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
    unsigned size = 0;
    EVP_DigestFinal_ex(context_.get(), bytes.data(), &size);
    std::string text;
    for (unsigned i = 0; i < size; ++i) text += format("{:02x}", bytes[i]);
    return text;
  }

 private:
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

int64_t size_on_disk(const fs::path& path) { return fs::exists(path) ? static_cast<int64_t>(fs::file_size(path)) : -1; }
bool is_cached(const Blob& blob) { return size_on_disk(blob.path) == blob.size; }
fs::path partial_path(const Blob& blob) { return blob.path.string() + ".incomplete"; }
int64_t partial_size(const Blob& blob) { return std::max<int64_t>(size_on_disk(partial_path(blob)), 0); }

class Worker {
 public:
  Worker(const Settings& settings, ProgressBar& progress, const std::atomic<bool>& abandoned)
      : connection_(settings), timeout_(settings.download_timeout), progress_(progress), abandoned_(abandoned) {}

  void fetch(const Blob& blob) {
    std::optional<File> lock;
    while (!lock.emplace(blob.lock).lock(blob.name)) continue;
    if (is_cached(blob)) return progress_.advance(blob.size);
    // What an earlier run left may be the cause of a mismatch.
    const bool resumes = partial_size(blob) > 0;
    if (!complete(blob) && !(resumes && complete(blob))) {
      fail("{} does not match its hash; try again, and check any proxy or mirror", blob.name);
    }
  }

 private:
  // Finishes the partial file. It becomes the blob if its hash is right, and is removed if not.
  bool complete(const Blob& blob) {
    const fs::path partial = partial_path(blob);
    const File file(partial);
    Digest digest(blob);
    int64_t size = 0;
    const auto count = [&](std::string_view bytes) {
      digest.add(bytes);
      size += std::ssize(bytes);
      progress_.advance(std::ssize(bytes));
    };
    const MappedFile earlier(partial);
    count({reinterpret_cast<const char*>(earlier.bytes().data()), earlier.bytes().size()});

    for (int failures = 0; size < blob.size;) {
      const int64_t offset = size;
      try {
        connection_.get({.route = blob.route, .offset = offset, .timeout = timeout_, .patient = true},
                        [&](std::string_view bytes) {
                          if (abandoned_) fail("another file failed");
                          if (size + std::ssize(bytes) > blob.size)
                            fail("the hub sends more than the {} bytes of {}", blob.size, blob.name);
                          file.append(bytes);
                          count(bytes);
                        });
        if (size < blob.size) throw HttpError("the answer ended early; try again", HttpError::Kind::transient);
      } catch (const HttpError& error) {
        failures = size > offset ? 0 : failures + 1;
        if (error.kind() != HttpError::Kind::transient || failures == kTriesWithoutProgress)
          fail("{}: {}", blob.name, error.what());
        std::this_thread::sleep_for(std::chrono::milliseconds(100 << failures));
      }
    }
    if (digest.hex() == blob.hash) {
      fs::rename(partial, blob.path);
      return true;
    }
    fs::remove(partial);
    progress_.advance(-size);
    return false;
  }

  Connection connection_;
  int timeout_;
  ProgressBar& progress_;
  const std::atomic<bool>& abandoned_;
};

void check_space(const fs::path& folder, int64_t needed) {
  fs::create_directories(folder);
  if (const auto free = static_cast<int64_t>(fs::space(folder).available); free < needed) {
    fail("it needs {} more, but {} has {} free; make room, or set HF_HOME to a larger disk", human_bytes(needed),
         folder.string(), human_bytes(free));
  }
}

}  // namespace

void download(const Settings& settings, std::vector<Blob> blobs) {
  std::erase_if(blobs, is_cached);
  if (blobs.empty()) return;
  int64_t total = 0;
  int64_t present = 0;
  for (const Blob& blob : blobs) {
    total += blob.size;
    present += partial_size(blob);
  }
  check_space(blobs[0].path.parent_path(), total - present);
  const std::string label = blobs.size() == 1 ? blobs[0].name : format("{} files", blobs.size());
  log::info("Downloading {} ({})", label, human_bytes(total));

  ProgressBar progress("Downloading", total);
  std::atomic<size_t> next = 0;
  std::atomic<bool> abandoned = false;
  const auto work = [&] {
    try {
      Worker worker(settings, progress, abandoned);
      for (size_t index = next++; index < blobs.size(); index = next++) worker.fetch(blobs[index]);
    } catch (...) {
      if (!abandoned.exchange(true)) throw;  // the first failure is the cause of the others
    }
  };
  std::vector<std::future<void>> workers(std::min(kWorkers, blobs.size()));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();
}

}  // namespace sluice::hub
