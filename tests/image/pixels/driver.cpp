// image_driver TOKEN_SIDE MIN_PIXELS MAX_PIXELS FILE...
// Prints a line for each file: the width and height of its picture, whose bytes go to FILE.rgb, or else an error.
#include <fstream>
#include <iostream>

#include "base/error.h"
#include "base/file.h"
#include "image/decode.h"
#include "image/picture.h"

int main(int count, char** arguments) {
  using namespace sluice;
  const image::Bounds bounds{std::atoi(arguments[1]), std::atoll(arguments[2]), std::atoll(arguments[3])};
  for (int i = 4; i < count; ++i) {
    try {
      const image::Picture picture(image::decode(read_text(arguments[i])), bounds);
      if (picture.tokens() > bounds.most_tokens()) return 1;
      const image::Bitmap& bitmap = picture.bitmap();
      std::ofstream(std::string(arguments[i]) + ".rgb")
          .write(reinterpret_cast<const char*>(bitmap.bytes.data()), picture.bytes());
      std::cout << bitmap.width << ' ' << bitmap.height << '\n';
    } catch (const Error& error) {
      std::cout << error.what() << '\n';
    }
  }
}
