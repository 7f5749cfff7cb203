#include "lacuna/sparse/attention/cuda/linked.h"

#include <algorithm>
#include <iostream>
#include <mutex>
#include <set>

#include "lacuna/ops/fuse/kernel.h"
#include "lacuna/sparse/attention/function/source.h"
#include "lacuna/tensor/cuda/compile.h"
#include "lacuna/tensor/cuda/runtime.h"
#include "lacuna/tensor/detail/check.h"

namespace lacuna::detail::cuda {
namespace {

/// Once for each function, though it has several kernels.
void say_that_it_compiles(const AttentionProblem& p) {
  static auto& told = *new std::set<std::string>;
  static std::mutex mutex;
  AttentionProblem forward = p;
  forward.sums_deltas = false, forward.queries = forward.keys = {};
  const std::scoped_lock lock(mutex);
  if (told.insert(write_linked_source(forward, false, 1, nullptr).text).second)
    std::clog << "lacuna: compiling attention for a new score or product function; later runs will reuse it\n";
}

}  // namespace

void launch_linked(std::string_view code, const void* namesake, LinkOptions options, cudaLaunchConfig_t config,
                   const AttentionProblem& problem, std::initializer_list<const void*> arguments) {
  LinkedSource source =
      write_linked_source(problem, problem.out_grad.data != nullptr, options.team, bad_index_report());
  struct {
    AttentionProblem problem;
    std::array<uint64_t, AttentionProblem::kLinkedWords> words;
  } first{problem, {}};
  require(source.words.size() <= first.words.size(), "the functions use too many numbers and tensors for a GPU");
  std::ranges::copy(source.words, first.words.begin());

  const char* name = nullptr;
  check(cudaFuncGetName(&name, namesake));
  const Linkable linkable{code, name, options.most_registers, [&] { say_that_it_compiles(problem); }};
  const void* kernel = compiled_kernel(std::move(source.text), fusion::prelude(), name, &linkable);
  allow_shared_memory(kernel, static_cast<int>(config.dynamicSmemBytes));
  std::vector<void*> all{&first};
  for (const void* argument : arguments) all.push_back(const_cast<void*>(argument));
  config.stream = stream();
  check(cudaLaunchKernelExC(&config, kernel, all.data()));
}

}  // namespace lacuna::detail::cuda
