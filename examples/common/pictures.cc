#include "examples/common/pictures.h"

#include <png.h>

#include <memory>

#include "examples/common/files.h"

namespace examples {

using namespace lacuna;

Tensor load_png(const std::filesystem::path& path, int channels) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  const std::unique_ptr<png_image, decltype(&png_image_free)> guard(&image, png_image_free);
  const auto check = [&](int succeeded) {
    require(succeeded != 0, "cannot read " + path.string() + ": " + image.message);
  };
  check(png_image_begin_read_from_file(&image, path.c_str()));
  // libpng would take 16 bits for linear light, and bend the values.
  require((image.format & PNG_FORMAT_FLAG_LINEAR) == 0, path.string() + " has 16 bits a channel; save it with 8");
  image.format = channels == 1 ? PNG_FORMAT_GRAY : PNG_FORMAT_RGB;
  const Tensor pixels = zeros({image.height, image.width, channels}, DType::u8);
  check(png_image_finish_read(&image, nullptr, pixels.data_ptr(), 0, nullptr));
  return permute(to(pixels, DType::f32), {2, 0, 1});
}

void save_png(const std::filesystem::path& path, const std::vector<Tensor>& panels) {
  constexpr int kMargin = 4;
  std::vector<Tensor> framed;
  framed.reserve(panels.size());
  for (const Tensor& panel : panels)
    framed.push_back(pad(to(panel, TensorOptions()), {kMargin, kMargin, kMargin, kMargin}, 0.5));
  const Tensor pixels = to(cat(framed, 1) * 255 + 0.5, DType::u8);
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.height = static_cast<png_uint_32>(pixels.size(0));
  image.width = static_cast<png_uint_32>(pixels.size(1));
  image.format = PNG_FORMAT_GRAY;
  const int succeeded = png_image_write_to_file(&image, path.c_str(), 0, pixels.data_ptr(), 0, nullptr);
  require(succeeded != 0, "cannot write " + path.string() + ": " + image.message);
}

}  // namespace examples
