#include "lacuna/tensor/cuda/compile.h"

#include <nvJitLink.h>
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

/// For a GPU that is newer than the toolkit, the driver finishes the work.
bool is_known(int architecture) { return architecture <= newest_architecture(); }

std::string run_nvrtc(const std::string& source, const char* prelude, int architecture, bool is_for_linking) {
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
  const std::string target = is_known(architecture) ? "-arch=sm_" + std::to_string(architecture) : "-arch=compute_80";
  const std::array options{target.c_str(), "-std=c++17", is_for_linking ? "-dlto" : kUnjoined};
  if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS)
    fail("NVRTC could not compile a kernel:\n", fetch(nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str());
  if (is_for_linking) return fetch(nvrtcGetLTOIRSize, nvrtcGetLTOIR);
  return is_known(architecture) ? fetch(nvrtcGetCUBINSize, nvrtcGetCUBIN) : fetch(nvrtcGetPTXSize, nvrtcGetPTX);
}

std::string run_linker(const std::string& functions, const Linkable& into, int architecture) {
  std::vector<std::string> words{"-lto", "-no-cache", text("-kernels-used=", into.kernel),
                                 "-arch=sm_" + std::to_string(architecture) + (architecture == 90 ? "a" : "")};
  if (!is_known(architecture)) words.back() = "-arch=compute_80", words.emplace_back("-ptx");
  if (into.most_registers > 0) words.push_back("-maxrregcount=" + std::to_string(into.most_registers));
  std::vector<const char*> options;
  options.reserve(words.size());
  for (const std::string& word : words) options.push_back(word.c_str());

  nvJitLinkHandle linker = nullptr;
  require(nvJitLinkCreate(&linker, options.size(), options.data()) == NVJITLINK_SUCCESS, "nvJitLink could not start");
  const std::unique_ptr<nvJitLinkHandle, decltype(&nvJitLinkDestroy)> owner(&linker, nvJitLinkDestroy);
  const auto fetch = [&](auto get_size, auto get) {
    std::size_t size = 0;
    get_size(linker, &size);
    std::string bytes(size, '\0');
    get(linker, bytes.data());
    return bytes;
  };
  const auto add = [&](std::string_view code) {
    return nvJitLinkAddData(linker, NVJITLINK_INPUT_LTOIR, code.data(), code.size(), nullptr) == NVJITLINK_SUCCESS;
  };
  if (!add(into.code) || !add(functions) || nvJitLinkComplete(linker) != NVJITLINK_SUCCESS)
    fail("nvJitLink could not link a kernel:\n", fetch(nvJitLinkGetErrorLogSize, nvJitLinkGetErrorLog).c_str());
  return is_known(architecture) ? fetch(nvJitLinkGetLinkedCubinSize, nvJitLinkGetLinkedCubin)
                                : fetch(nvJitLinkGetLinkedPtxSize, nvJitLinkGetLinkedPtx);
}

std::string build(const std::string& source, const char* prelude, int architecture, const Linkable* into) {
  if (into == nullptr) return run_nvrtc(source, prelude, architecture, false);
  into->on_start();
  return run_linker(run_nvrtc(source, prelude, architecture, true), *into, architecture);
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

std::string digest(std::string_view bytes) { return std::to_string(std::hash<std::string_view>()(bytes)); }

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

std::string compile(const std::string& source, const char* prelude, int architecture, const Linkable* into) {
  const fs::path folder = cache_folder();
  if (folder.empty()) return build(source, prelude, architecture, into);
  int major = 0, minor = 0;
  check(nvrtcVersion(&major, &minor));
  std::string key = text(major, '.', minor, ' ', architecture, kUnjoined, prelude, source);
  if (into != nullptr) key += text(digest(into->code), into->kernel, into->most_registers);
  const fs::path file = folder / (digest(key) + ".kernel");
  std::string code = read_code(file, key);
  if (code.empty()) write_code(file, key, code = build(source, prelude, architecture, into));
  return code;
}

cudaKernel_t compiled_kernel(std::string source, const char* prelude, const char* name, const Linkable* into) {
  struct Entry {
    std::mutex mutex;
    std::string code;
    cudaKernel_t kernel = nullptr;
  };
  static auto& entries = *new std::map<std::tuple<int, std::string, std::string>, Entry>;
  static std::mutex mutex;
  const int architecture = gpu::architecture(current_device());
  std::unique_lock all(mutex);
  auto& [key, entry] = *entries.try_emplace({architecture, name, std::move(source)}).first;
  all.unlock();

  const std::scoped_lock lock(entry.mutex);
  if (entry.kernel != nullptr) return entry.kernel;
  entry.code = compile(std::get<2>(key), prelude, architecture, into);
  cudaLibrary_t library = nullptr;
  check(cudaLibraryLoadData(&library, entry.code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  check(cudaLibraryGetKernel(&entry.kernel, library, name));
  return entry.kernel;
}

}  // namespace lacuna::detail::cuda
