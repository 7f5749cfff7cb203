#include <zlib.h>

#include <algorithm>
#include <cmath>

#include "lacuna/inspect/detail/axes.h"
#include "lacuna/inspect/detail/markup.h"
#include "lacuna/inspect/plots.h"
#include "lacuna/io/detail/files.h"
#include "lacuna/tensor/detail/portable.h"

namespace lacuna {

using namespace detail;

namespace {

std::string big_endian(uint64_t number) {
  std::string bytes;
  for (int shift = 24; shift >= 0; shift -= 8) bytes += static_cast<char>(number >> shift);
  return bytes;
}

const Bytef* bytes_of(const std::string& data) { return reinterpret_cast<const Bytef*>(data.data()); }

/// `lines` has a zero before each row's red, green and blue bytes.
std::string png_of(const std::string& lines, int64_t rows, int64_t columns) {
  const auto chunk = [](const std::string& named) {
    return big_endian(named.size() - 4) + named + big_endian(crc32_z(0, bytes_of(named), named.size()));
  };
  uLongf size = compressBound(lines.size());
  std::string packed(size, '\0');
  require(compress(reinterpret_cast<Bytef*>(packed.data()), &size, bytes_of(lines), lines.size()) == Z_OK,
          "there is no memory to compress the image");
  const std::string eight_bit_colour{8, 2, 0, 0, 0};
  return "\x89PNG\r\n\x1a\n" + chunk("IHDR" + big_endian(columns) + big_endian(rows) + eight_bit_colour) +
         chunk("IDAT" + packed.substr(0, size)) + chunk("IEND");
}

std::string base64(const std::string& data) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string digits;
  for (std::size_t first = 0; first < data.size(); first += 3) {
    const std::size_t count = std::min<std::size_t>(3, data.size() - first);
    uint32_t bits = 0;
    for (std::size_t i = 0; i < 3; ++i) bits = bits << 8 | (i < count ? bytes_of(data)[first + i] : 0);
    for (std::size_t i = 0; i < 4; ++i) digits += i <= count ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return digits;
}

std::pair<double, double> range_of(std::vector<double> values, const plots::Images& images) {
  std::erase_if(values, [](double value) { return !std::isfinite(value); });
  const auto [least, greatest] = values.empty() ? std::ranges::minmax({0.0}) : std::ranges::minmax(values);
  const double low = images.low.value_or(std::min(least, images.high.value_or(least)));
  const double high = images.high.value_or(std::max(greatest, low));
  require(std::isfinite(low) && std::isfinite(high) && low <= high,
          "low and high must be finite and in that order, but they are ", low, " and ", high);
  return {low, high};
}

}  // namespace

std::string to_svg(const plots::Images& images) {
  const OpScope scope("to_svg");
  const Tensor& x = images.pixels;
  require_defined(x, "the pixels");
  const int64_t channels = x.dim() < 3 ? 1 : x.size(-3), count = x.dim() == 4 ? x.size(0) : 1;
  require(x.dim() >= 2 && x.dim() <= 4 && (channels == 1 || channels == 3) && x.numel() > 0,
          "the pixels must be [rows, columns], [1 or 3, rows, columns] or a batch of those, not ", x.shape());
  require(images.captions.empty() || std::ssize(images.captions) == count, "there are ", images.captions.size(),
          " captions for ", count, " images");
  const int64_t rows = x.size(-2), columns = x.size(-1), area = rows * columns;
  const std::vector<double> values = x.to_vector<double>();
  const auto [low, high] = range_of(values, images);
  const auto lines_of = [&, least = low, range = static_cast<long double>(high) - low](int64_t image) {
    std::string lines;
    for (int64_t pixel = 0; pixel < area; ++pixel) {
      if (pixel % columns == 0) lines += '\0';
      std::string colour;
      bool is_finite = true;
      for (int64_t channel = 0; channel < 3; ++channel) {
        const long double value = values[(image * channels + channel % channels) * area + pixel];
        is_finite = is_finite && std::isfinite(value);
        if (is_finite)
          colour += static_cast<char>(
              std::lround(255 * (range == 0 ? 0.5L : std::clamp((value - least) / range, 0.0L, 1.0L))));
      }
      lines += is_finite ? colour : std::string{'\xff', '\0', '\xff'};
    }
    return lines;
  };

  constexpr int64_t kLeastSide = 96, kMargin = 10, kWidestRow = 900;
  const int64_t zoom = ceil_div(kLeastSide, std::max(rows, columns)), top = images.title.empty() ? kMargin : 30;
  const int64_t step_x = std::max(kLeastSide, zoom * columns) + kMargin;
  const int64_t step_y = zoom * rows + kMargin + (images.captions.empty() ? 0 : kPlotLine);
  const int64_t per_row = std::clamp<int64_t>(kWidestRow / step_x, 1, count);
  std::string svg = svg_start(kMargin + std::max(per_row * step_x, width_of_label(images.title)),
                              top + ceil_div(count, per_row) * step_y, kPlotFont) +
                    title_at(kMargin, images.title);
  for (int64_t image = 0; image < count; ++image) {
    const int64_t left = kMargin + image % per_row * step_x, upper = top + image / per_row * step_y;
    svg += text("<image x='", left, "' y='", upper, "' width='", zoom * columns, "' height='", zoom * rows,
                "' style='image-rendering: pixelated' href='data:image/png;base64,",
                base64(png_of(lines_of(image), rows, columns)), "'/>\n");
    if (!images.captions.empty())
      svg += label_at(left, upper + zoom * rows + 10, shortened(images.captions[image], step_x / kPlotLetter));
  }
  return svg + "</svg>\n";
}

void save_svg(const std::filesystem::path& path, const plots::Images& images) {
  const OpScope scope("save_svg");
  write_file(path, to_svg(images));
}

}  // namespace lacuna
