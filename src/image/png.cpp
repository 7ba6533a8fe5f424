#include <png.h>

#include <algorithm>
#include <new>

#include "base/error.h"
#include "image/codecs.h"

namespace sluice::image {
namespace {

[[noreturn]] void raise_error(png_structp /*codec*/, const char* message) {
  fail("it is a damaged PNG file: {}", message);
}

void ignore_warning(png_structp /*codec*/, const char* /*message*/) {}

void read_bytes(png_structp codec, uint8_t* bytes, size_t count) {
  std::string_view& rest = *static_cast<std::string_view*>(png_get_io_ptr(codec));
  if (count > rest.size()) raise_error(codec, "it is cut short");
  std::copy_n(rest.begin(), count, bytes);
  rest.remove_prefix(count);
}

struct Reader {
  Reader() = default;
  Reader(const Reader&) = delete;
  ~Reader() { png_destroy_read_struct(&codec, &info, nullptr); }

  png_structp codec = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, raise_error, ignore_warning);
  png_infop info = png_create_info_struct(codec);
};

}  // namespace

// libpng's simplified reader would apply gamma, and has no way to the Exif data.
Decoded decode_png(std::string_view file) {
  const Reader reader;
  const auto& [codec, info] = reader;
  if (info == nullptr) throw std::bad_alloc();
  png_set_read_fn(codec, &file, read_bytes);
  // Text and profiles are not needed, and may inflate to any size.
  png_set_keep_unknown_chunks(codec, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
  png_set_keep_unknown_chunks(codec, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<const uint8_t*>("eXIf"), 1);
  png_read_info(codec, info);
  const auto width = static_cast<int>(png_get_image_width(codec, info));
  const auto height = static_cast<int>(png_get_image_height(codec, info));
  check_size(width, height);

  png_set_expand(codec);
  png_set_strip_16(codec);
  png_set_gray_to_rgb(codec);
  png_set_add_alpha(codec, 0xff, PNG_FILLER_AFTER);
  png_set_interlace_handling(codec);
  png_read_update_info(codec, info);
  std::vector<uint8_t> rgba(size_t{4} * width * height);
  std::vector<uint8_t*> rows(height);
  for (int y = 0; y < height; ++y) rows[y] = &rgba[size_t{4} * width * y];
  png_read_image(codec, rows.data());
  png_read_end(codec, info);

  png_uint_32 exif_size = 0;
  uint8_t* exif = nullptr;
  png_get_eXIf_1(codec, info, &exif_size, &exif);
  return {over_white(rgba, width, height), {exif, exif + exif_size}};
}

}  // namespace sluice::image
