#include "lacuna/distributed/detail/mpi_transport.h"

#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <iostream>

#include "lacuna/tensor/detail/check.h"
#include "lacuna/tensor/detail/raw.h"

namespace lacuna::detail {
namespace {

using distributed::ReduceOp;

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> message{};
  int length = 0;
  MPI_Error_string(status, message.data(), &length);
  fail("MPI error: ", message.data());
}

int as_count(int64_t count) {
  require(count <= INT_MAX, "MPI takes fewer than 2^31 items at once, not ", count);
  return static_cast<int>(count);
}

MPI_Datatype type_of(const Tensor& x) {
  switch (x.dtype()) {
    case DType::f64: return MPI_DOUBLE;
    case DType::f32: return MPI_FLOAT;
    case DType::i64: return MPI_INT64_T;
    case DType::i32: return MPI_INT32_T;
    default: return element_size(x.dtype()) == 2 ? MPI_UINT16_T : MPI_UINT8_T;
  }
}

/// The address of an element of a contiguous tensor.
void* at(const Tensor& x, int64_t element) { return elements<std::byte>(x) + element * element_size(x.dtype()); }

/// Checks call(first, count) for each part of that many elements.
template <class Call>
void in_parts(int64_t total, int part_size, const Call& call) {
  for (int64_t first = 0; first < total; first += part_size)
    check(call(first, static_cast<int>(std::min<int64_t>(part_size, total - first))));
}

/// Without a way to reach its launcher, MPI takes each task for a job of its own.
void require_joined_tasks() {
  int size = 0;
  check(MPI_Comm_size(MPI_COMM_WORLD, &size));
  for (const char* name : {"SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"}) {
    const char* tasks = std::getenv(name);
    if (size == 1 && tasks != nullptr && std::strtol(tasks, nullptr, 10) > 1)
      fail(name, " says that ", tasks,
           " tasks were started, but MPI has not joined them, so each would train alone; give srun --mpi=pmix, or use "
           "the mpirun of the MPI that is linked, or unset the variable if the tasks are meant to be apart");
  }
}

struct Layout {
  explicit Layout(const Shares& shares) {
    int64_t offset = 0;
    for (const int64_t share : shares) {
      counts.push_back(as_count(share));
      offsets.push_back(as_count(offset));
      offset += share;
    }
  }

  std::vector<int> counts, offsets;
};

/// A call's two tensors, in the host's memory.
struct Staged {
  Staged(const Tensor& source, const Tensor& target)
      : in(packed(source, {source.dtype(), Device::cpu()})),
        out(target.device().is_cpu() ? target : empty(target.shape(), target.dtype())),
        destination(target) {}

  void deliver() const {
    if (!out.is_same(destination)) copy(destination, out);
  }

  Tensor in, out, destination;
};

}  // namespace

struct MpiTransport::State {
  bool started_mpi = false;
  int threading = MPI_THREAD_SINGLE;
  MPI_Comm ranks = MPI_COMM_NULL;
  std::vector<Staged> sums;
  std::vector<MPI_Request> requests;
};

MpiTransport::MpiTransport() : state_(std::make_unique<State>()) {
  int has_started = 0, has_ended = 0;
  check(MPI_Initialized(&has_started));
  check(MPI_Finalized(&has_ended));
  require(has_ended == 0, "MPI has ended, and cannot start twice in a process; keep one World for the whole program");
  state_->started_mpi = has_started == 0;
  if (state_->started_mpi) {
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &state_->threading));
    require(state_->threading >= MPI_THREAD_FUNNELED,
            "this MPI grants only MPI_THREAD_SINGLE, but Lacuna runs threads; link an MPI that was built for them");
  } else {
    check(MPI_Query_thread(&state_->threading));
  }
  require_allowed_thread();
  require_joined_tasks();

  // A copy, so that these calls and this error handler never meet the program's own.
  check(MPI_Comm_dup(MPI_COMM_WORLD, &state_->ranks));
  check(MPI_Comm_set_errhandler(state_->ranks, MPI_ERRORS_RETURN));
  check(MPI_Comm_rank(state_->ranks, &rank_));
  check(MPI_Comm_size(state_->ranks, &size_));
  MPI_Comm machine = MPI_COMM_NULL;
  check(MPI_Comm_split_type(state_->ranks, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine));
  check(MPI_Comm_rank(machine, &local_rank_));
  check(MPI_Comm_free(&machine));
}

MpiTransport::~MpiTransport() = default;

void MpiTransport::close() {
  check(MPI_Comm_free(&state_->ranks));
  if (state_->started_mpi) check(MPI_Finalize());
}

void MpiTransport::abort_job_at_exit() {
  const auto abort_job = [] {
    std::cout.flush();
    static_cast<void>(std::fflush(nullptr));
    int has_ended = 0;
    MPI_Finalized(&has_ended);
    if (has_ended == 0) MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  };
  if (std::atexit(abort_job) != 0) abort_job();
}

void MpiTransport::require_allowed_thread() const {
  if (state_->threading >= MPI_THREAD_SERIALIZED) return;
  int is_main = 0;
  check(MPI_Is_thread_main(&is_main));
  require(is_main != 0, "MPI was started without MPI_THREAD_SERIALIZED, so only the thread that started it may use it");
}

void MpiTransport::gather_bytes(std::span<const std::byte> own, void* all) {
  const int count = as_count(std::ssize(own));
  check(MPI_Allgather(own.data(), count, MPI_BYTE, all, count, MPI_BYTE, state_->ranks));
}

Shares MpiTransport::answering(const Shares& sent) {
  Shares received(sent.size());
  check(MPI_Alltoall(sent.data(), 1, MPI_INT64_T, received.data(), 1, MPI_INT64_T, state_->ranks));
  return received;
}

void MpiTransport::pass(const Tensor& x, int from, int to) {
  Shares sent(size()), received(size());
  (rank() == from ? sent[to] : received[from]) = x.numel();
  const Tensor nothing = empty({0}, x.dtype());
  all_to_all(rank() == from ? x : nothing, sent, rank() == from ? nothing : x, received);
}

void MpiTransport::all_reduce(const Tensor& in, const Tensor& out, ReduceOp op) {
  const Staged host(in, out);
  MPI_Op how = op == ReduceOp::max ? MPI_MAX : op == ReduceOp::min ? MPI_MIN : MPI_SUM;
  in_parts(in.numel(), part_size, [&](int64_t first, int count) {
    return MPI_Allreduce(at(host.in, first), at(host.out, first), count, type_of(in), how, state_->ranks);
  });
  host.deliver();
}

void MpiTransport::all_gather(const Tensor& in, const Tensor& out, const Shares& shares) {
  const Staged host(in, out);
  if (out.numel() <= part_size) {
    const Layout layout(shares);
    check(MPI_Allgatherv(host.in.data_ptr(), layout.counts[rank()], type_of(in), host.out.data_ptr(),
                         layout.counts.data(), layout.offsets.data(), type_of(in), state_->ranks));
  } else {
    for (int root = 0; root < size(); ++root) {
      const Tensor piece = view(host.out, {shares[root]}, {1}, range_of(shares, root).begin);
      if (root == rank()) copy(piece, reshaped(host.in, piece.shape()));
      broadcast(piece, root);
    }
  }
  host.deliver();
}

void MpiTransport::reduce_scatter(const Tensor& in, const Tensor& out, const Shares& shares) {
  const Staged host(in, out);
  if (in.numel() <= part_size) {
    check(MPI_Reduce_scatter(host.in.data_ptr(), host.out.data_ptr(), Layout(shares).counts.data(), type_of(in),
                             MPI_SUM, state_->ranks));
  } else {
    for (int root = 0; root < size(); ++root) {
      in_parts(shares[root], part_size, [&](int64_t first, int count) {
        return MPI_Reduce(at(host.in, range_of(shares, root).begin + first),
                          root == rank() ? at(host.out, first) : nullptr, count, type_of(in), MPI_SUM, root,
                          state_->ranks);
      });
    }
  }
  host.deliver();
}

void MpiTransport::broadcast(const Tensor& in_out, int root) {
  const Staged host(rank() == root ? in_out : empty({0}), in_out);
  const Tensor& buffer = rank() == root ? host.in : host.out;
  in_parts(buffer.numel(), part_size, [&](int64_t first, int count) {
    return MPI_Bcast(at(buffer, first), count, type_of(buffer), root, state_->ranks);
  });
  if (rank() != root) host.deliver();
}

/// Between pairs, since no rank knows whether the pieces of two others need parts.
void MpiTransport::all_to_all(const Tensor& in, const Shares& sent, const Tensor& out, const Shares& received) {
  const Staged host(in, out);
  std::vector<MPI_Request> requests;
  const auto post = [&](const auto& start, const Tensor& x, const Shares& shares) {
    int64_t begin = 0;
    for (int peer = 0; peer < size(); begin += shares[peer++]) {
      in_parts(shares[peer], part_size, [&](int64_t first, int count) {
        return start(at(x, begin + first), count, type_of(x), peer, 0, state_->ranks, &requests.emplace_back());
      });
    }
  };
  post(MPI_Irecv, host.out, received);
  post(MPI_Isend, host.in, sent);
  check(MPI_Waitall(as_count(std::ssize(requests)), requests.data(), MPI_STATUSES_IGNORE));
  host.deliver();
}

void MpiTransport::start_sum(const Tensor& in, const Tensor& out) {
  const Staged& host = state_->sums.emplace_back(in, out);
  in_parts(in.numel(), part_size, [&](int64_t first, int count) {
    return MPI_Iallreduce(at(host.in, first), at(host.out, first), count, type_of(in), MPI_SUM, state_->ranks,
                          &state_->requests.emplace_back(MPI_REQUEST_NULL));
  });
}

void MpiTransport::advance_sums() {
  int are_done = 0;
  check(MPI_Testall(as_count(std::ssize(state_->requests)), state_->requests.data(), &are_done, MPI_STATUSES_IGNORE));
}

void MpiTransport::finish_sums() {
  check(MPI_Waitall(as_count(std::ssize(state_->requests)), state_->requests.data(), MPI_STATUSES_IGNORE));
  state_->requests.clear();
  for (const Staged& host : std::exchange(state_->sums, {})) host.deliver();
}

}  // namespace lacuna::detail
