#include <array>
#include <cstdio>
#include <memory>

#include "base/error.h"
#include "image/codecs.h"

// These need <cstdio> first, and stand in this order.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace sluice::image {
namespace {

// A scan of a few bytes costs a pass over the whole image. Encoders write about ten.
constexpr int kMaxScans = 64;

[[noreturn]] void raise_error(j_common_ptr codec) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  codec->err->format_message(codec, message.data());
  fail("it is a damaged JPEG file: {}", message.data());
}

// Of the warnings, Pillow too refuses only a file that is cut short.
void on_message(j_common_ptr codec, int /*level*/) {
  if (codec->err->msg_code == JWRN_JPEG_EOF) raise_error(codec);
}

void count_scans(j_common_ptr codec) {
  if (reinterpret_cast<j_decompress_ptr>(codec)->input_scan_number > kMaxScans) {
    fail("it is a JPEG file of more than {} scans", kMaxScans);
  }
}

std::string find_exif(const jpeg_decompress_struct& codec) {
  for (jpeg_saved_marker_ptr marker = codec.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.starts_with(kExifMark)) return std::string(data);
  }
  return {};
}

// Files follow Adobe in storing each ink inverted.
void convert_inks(std::span<const uint8_t> cmyk, uint8_t* rgb) {
  for (size_t pixel = 0; pixel < cmyk.size(); pixel += 4) {
    for (int channel = 0; channel < kChannels; ++channel) *rgb++ = unscale(cmyk[pixel + channel] * cmyk[pixel + 3]);
  }
}

}  // namespace

Decoded decode_jpeg(std::string_view file) {
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{.progress_monitor = count_scans};
  jpeg_decompress_struct codec{.err = jpeg_std_error(&errors)};
  errors.error_exit = raise_error;
  errors.emit_message = on_message;
  jpeg_create_decompress(&codec);
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> owner(&codec, jpeg_destroy_decompress);
  codec.progress = &progress;
  jpeg_mem_src(&codec, reinterpret_cast<const uint8_t*>(file.data()), file.size());
  jpeg_save_markers(&codec, JPEG_APP0 + 1, UINT16_MAX);
  jpeg_read_header(&codec, TRUE);
  check_size(codec.image_width, codec.image_height);

  const bool has_inks = codec.out_color_space == JCS_CMYK;
  if (!has_inks) codec.out_color_space = JCS_RGB;
  jpeg_start_decompress(&codec);
  Decoded decoded{{static_cast<int>(codec.output_width), static_cast<int>(codec.output_height)}, find_exif(codec)};
  std::vector<uint8_t> inks(size_t{4} * codec.output_width);
  for (int y = 0; y < decoded.bitmap.height; ++y) {
    uint8_t* row = has_inks ? inks.data() : decoded.bitmap.at(0, y);
    jpeg_read_scanlines(&codec, &row, 1);
    if (has_inks) convert_inks(inks, decoded.bitmap.at(0, y));
  }
  return decoded;
}

}  // namespace sluice::image
