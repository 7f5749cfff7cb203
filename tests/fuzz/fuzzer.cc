// libFuzzer's entry point. The environment variable PARSER picks one of readers.h.

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

#include "tests/fuzz/readers.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const int file = memfd_create("input", 0);
  static const char* const parser = std::getenv("PARSER");
  if (parser == nullptr || ftruncate(file, 0) != 0 || pwrite(file, data, size, 0) != static_cast<ssize_t>(size))
    std::abort();
  lacuna::set_memory_checks(true);
  lacuna::set_num_threads(1);
  lacuna::test::read_every_way(parser, "/proc/self/fd/" + std::to_string(file));
  return 0;
}
