#include "lacuna/tensor/cuda/compile.h"

#include <nvrtc.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <sstream>
#include <vector>

#include "lacuna/tensor/cuda/runtime.h"
#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/gpu.h"

namespace lacuna::detail::cuda {
namespace {

namespace fs = std::filesystem;

void check(nvrtcResult status) { require(status == NVRTC_SUCCESS, "NVRTC error: ", nvrtcGetErrorString(status)); }

int newest_architecture() {
  int count = 0;
  check(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  check(nvrtcGetSupportedArchs(known.data()));
  return known.back();
}

// Joining a product and a sum would make a value depend on the kernel that computes it.
constexpr const char* kUnjoined = "--fmad=false";

std::string run_nvrtc(const std::string& source, const char* prelude, int architecture) {
  const char* header_name = "prelude.cuh";
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.c_str(), "fused.cu", 1, &prelude, &header_name));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program, nvrtcDestroyProgram);
  const auto fetch = [&](auto get_size, auto get) {
    std::size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  };
  // For a GPU that is newer than NVRTC, the driver finishes the work.
  const bool is_known = architecture <= newest_architecture();
  const std::string target = is_known ? "-arch=sm_" + std::to_string(architecture) : "-arch=compute_80";
  const std::array options{target.c_str(), "-std=c++17", kUnjoined};
  if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS)
    fail("NVRTC could not compile a kernel:\n", fetch(nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str());
  return is_known ? fetch(nvrtcGetCUBINSize, nvrtcGetCUBIN) : fetch(nvrtcGetPTXSize, nvrtcGetPTX);
}

/// Empty if there is none.
fs::path cache_folder() {
  for (const auto& [variable, rest] : {std::pair{"LACUNA_CACHE", "kernels"},
                                       {"XDG_CACHE_HOME", "lacuna/kernels"},
                                       {"HOME", ".cache/lacuna/kernels"}}) {
    const char* folder = std::getenv(variable);
    if (folder != nullptr && *folder != '\0') return fs::path(folder) / rest;
  }
  return {};
}

std::string digest(const std::string& bytes) { return std::to_string(std::hash<std::string>()(bytes)); }

// A file holds a line with the digest of the key and the code, and then the code. So one that is damaged, or is another
// key's, is never taken.

std::string read_code(const fs::path& file, const std::string& key) {
  std::ifstream stream(file, std::ios::binary);
  std::string expected;
  std::ostringstream code;
  std::getline(stream, expected);
  code << stream.rdbuf();
  return digest(key + code.str()) == expected ? code.str() : "";
}

/// Other processes see the whole file or none of it.
void write_code(const fs::path& file, const std::string& key, const std::string& code) {
  std::error_code ignored;
  fs::create_directories(file.parent_path(), ignored);
  const fs::path draft = file.string() + '.' + std::to_string(std::random_device()());
  std::ofstream(draft, std::ios::binary) << digest(key + code) << '\n' << code;
  fs::rename(draft, file, ignored);
  fs::remove(draft, ignored);
}

}  // namespace

std::string compile(const std::string& source, const char* prelude, int architecture) {
  const fs::path folder = cache_folder();
  if (folder.empty()) return run_nvrtc(source, prelude, architecture);
  int major = 0, minor = 0;
  check(nvrtcVersion(&major, &minor));
  const std::string key = text(major, '.', minor, ' ', architecture, kUnjoined, prelude, source);
  const fs::path file = folder / (digest(key) + ".kernel");
  std::string code = read_code(file, key);
  if (code.empty()) write_code(file, key, code = run_nvrtc(source, prelude, architecture));
  return code;
}

cudaKernel_t compiled_kernel(std::string source, const char* prelude, const char* name) {
  struct Entry {
    std::mutex mutex;
    std::string code;
    cudaKernel_t kernel = nullptr;
  };
  static auto& entries = *new std::map<std::pair<int, std::string>, Entry>;
  static std::mutex mutex;
  const int architecture = gpu::architecture(current_device());
  std::unique_lock all(mutex);
  auto& [key, entry] = *entries.try_emplace({architecture, std::move(source)}).first;
  all.unlock();

  const std::scoped_lock lock(entry.mutex);
  if (entry.kernel != nullptr) return entry.kernel;
  entry.code = compile(key.second, prelude, architecture);
  cudaLibrary_t library = nullptr;
  check(cudaLibraryLoadData(&library, entry.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  check(cudaLibraryGetKernel(&entry.kernel, library, name));
  return entry.kernel;
}

}  // namespace lacuna::detail::cuda
