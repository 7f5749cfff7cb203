#include "examples/common/pictures.h"

#include <png.h>

#include <cstdio>
#include <cstring>
#include <memory>

#include "examples/common/files.h"

namespace examples {

using namespace lacuna;

namespace {

/// libpng's short interface would correct gamma and blend in the alpha, which bends values that are measurements.
struct PngReader {
  explicit PngReader(std::string* prefix)
      : png(png_create_read_struct(PNG_LIBPNG_VER_STRING, prefix, on_error, [](png_structp, png_const_charp) {})),
        info(png_create_info_struct(png)) {}
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

  static void on_error(png_structp failed, png_const_charp message) {
    throw std::runtime_error(*static_cast<std::string*>(png_get_error_ptr(failed)) + message);
  }

  png_structp png;
  png_infop info;
};

}  // namespace

Tensor load_png(const std::filesystem::path& path, int channels) {
  std::string prefix = "cannot read " + path.string() + ": ";
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (file == nullptr) throw std::runtime_error(prefix + std::strerror(errno));
  const PngReader reader(&prefix);
  require(reader.info != nullptr, prefix + "out of memory");
  png_init_io(reader.png, file.get());
  png_read_info(reader.png, reader.info);
  require(png_get_bit_depth(reader.png, reader.info) <= 8, path.string() + " has 16 bits a channel; save it with 8");
  png_set_expand(reader.png);
  png_set_gray_to_rgb(reader.png);
  png_set_add_alpha(reader.png, 255, PNG_FILLER_AFTER);
  const Tensor pixels = zeros(
      {png_get_image_height(reader.png, reader.info), png_get_image_width(reader.png, reader.info), 4}, DType::u8);
  std::vector<png_bytep> rows(pixels.size(0));
  for (std::int64_t row = 0; row < pixels.size(0); ++row)
    rows[row] = pixels.data<std::uint8_t>() + row * pixels.size(1) * 4;
  png_read_image(reader.png, rows.data());

  const Tensor planes = permute(to(pixels, DType::f32), {2, 0, 1});
  const Tensor colours = where(slice(planes, 0, 3, 4) > 0, slice(planes, 0, 0, 3), 0);
  require(channels == 3 || equal(amin(colours, 0), amax(colours, 0)), path.string() + " is in colour, not grey levels");
  return slice(colours, 0, 0, channels);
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
