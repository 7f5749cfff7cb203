// A program with OpenMP and libcurl of its own, which Lacuna must leave as they are. It prints its threads, then the
// file of each library that it has loaded.

#include <dlfcn.h>
#include <lacuna/lacuna.h>
#include <link.h>
#include <omp.h>

#include <filesystem>
#include <iostream>

// libcurl's headers need not be installed.
extern "C" char* curl_version();

using namespace lacuna;

int main() try {
  int own_threads = 0;
#pragma omp parallel reduction(+ : own_threads)
  own_threads += 1;

  const Tensor x = ones({512, 512});
  save_npz("product.npz", {{"product", matmul(x, x)}});
  if (mean(load_npz("product.npz").at("product")).item<double>() != 512) return 1;

  const auto threads = std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  std::cout << "threads " << own_threads << ' ' << omp_get_max_threads() << ' ' << threads << '\n';
  std::cout << "standard " << __cplusplus << '\n' << curl_version() << '\n';
  for (const char* name : {"_ZN3hwy16SupportedTargetsEv", "cudaMalloc"}) {
    if (dlsym(RTLD_DEFAULT, name) != nullptr) std::cout << "leaked " << name << '\n';
  }
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t /*size*/, void* /*data*/) {
        std::cout << library->dlpi_name << '\n';
        return 0;
      },
      nullptr);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
