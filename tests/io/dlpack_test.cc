#include <dlpack/dlpack.h>
#include <lacuna/io/dlpack.h>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

LACUNA_DEVICE_SUITE(DLPack);

TEST_P(DLPack, SharesMemoryInEveryDtype) {
  const int64_t before = memory_stats(device()).allocated;
  for (int dtype = 0; dtype < 8; ++dtype) {
    const Tensor x = slice(transpose(to(rand({4, 6}, device()) * 2, static_cast<DType>(dtype)), 0, 1), 0, 1, 6, 2);
    for (const Tensor& shared : {from_dlpack(to_dlpack(x)), from_dlpack(to_dlpack_unversioned(x))}) {
      EXPECT_EQ(shared.data_ptr(), x.data_ptr());
      EXPECT_TRUE(equal(shared, x));
    }
  }
  EXPECT_CLOSE(from_dlpack(to_dlpack(constant({5}, {}))), {5});
  EXPECT_EQ(from_dlpack(to_dlpack(zeros({0, 3}, device()))).shape(), Shape(0, 3));
  EXPECT_EQ(memory_stats(device()).allocated, before);
}

TEST_P(DLPack, TheTapeSeesAWriteAfterARoundTrip) {
  const Tensor x = learnable({3, 4});
  const std::vector<std::function<Tensor()>> trips{
      [&] { return from_dlpack(to_dlpack(x)); }, [&] { return from_dlpack(to_dlpack_unversioned(x[1])); },
      [&] { return from_dlpack(to_dlpack(from_dlpack(to_dlpack(x))[{1, 2}])); }};
  for (const auto& trip : trips) {
    const Tensor y = sum(x * x);
    trip() += 7;
    EXPECT_REFUSED(backward(y), "changed in place");
  }
  EXPECT_CLOSE(x, {10, 25});

  const Tensor shared = trips[0](), y = sum(shared * learnable({1, 1})), doubled = x * 2;
  fill_(detach(x), 1);
  EXPECT_REFUSED(backward(y), "changed in place");
  from_dlpack(to_dlpack(doubled)) *= 5;
  EXPECT_REFUSED(sum(doubled), "through a constant");
}

TEST_P(DLPack, ASourceThatCameBackMayOverlapTheTarget) {
  const Tensor x = arange(5000, device());
  copy_(x[{1, 5000}], from_dlpack(to_dlpack(x[{0, -1}])));
  EXPECT_TRUE(equal(x[{1, 5000}], arange(4999, device())));
}

struct Lender {
  std::array<float, 5> values{9, 1, 2, 3, 4};
  std::array<int64_t, 2> shape{2, 2};
  int returns = 0;
  DLManagedTensorVersioned managed{
      {1, 0},
      this,
      [](DLManagedTensorVersioned* self) { ++static_cast<Lender*>(self->manager_ctx)->returns; },
      0,
      {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, sizeof(float)}};
};

TEST(DLPackImport, GivesMemoryBackOnceAndNeverKeepsItAsAGradient) {
  Lender lender;
  const Tensor x = zeros({2, 2}).requires_grad(true);
  {
    const Tensor row = select(from_dlpack(&lender.managed), 0, 1);
    row *= 10;
    EXPECT_EQ(lender.returns, 0);
  }
  EXPECT_EQ(lender.returns, 1);
  const auto lend = [&](const RuleContext& /*c*/) { return Tensors{from_dlpack(&lender.managed)}; };
  backward(record("lend", tensor(0.0), {x}, {}, lend) + record("lend", tensor(0.0), {x}, {}, lend));
  EXPECT_CLOSE(x.grad(), {2, 4, 60, 80});
  EXPECT_THAT(lender.values, testing::ElementsAre(9, 1, 2, 30, 40));
  EXPECT_EQ(lender.returns, 3);

  lender.managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  from_dlpack(&lender.managed) *= 0;
  EXPECT_EQ(lender.values[1], 1);
  EXPECT_EQ(lender.returns, 4);
}

/// Some of another library's floats, as a vector.
Tensor borrowed(Lender& lender, float* first, int64_t count) {
  lender.shape[0] = count;
  lender.managed.dl_tensor = {first, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, lender.shape.data(), nullptr, 0};
  return from_dlpack(&lender.managed);
}

TEST(DLPackImport, TheTapeSeesAWriteToMemoryThatAnotherLibraryHandsBack) {
  Lender lender;
  const Tensor x = tensor({1.0F, 2.0F, 3.0F}).requires_grad(true), y = sum(x * x);
  DLManagedTensorVersioned* lent = to_dlpack(x);
  borrowed(lender, static_cast<float*>(lent->dl_tensor.data) + 1, 2) += 7;
  lent->deleter(lent);
  EXPECT_CLOSE(x, {1, 9, 10});
  EXPECT_REFUSED(backward(y), "changed in place");
  EXPECT_EQ(lender.returns, 1);
}

TEST(DLPackImport, TheTapeSeesAWriteThroughAnImportThatOverlaps) {
  std::array<float, 6> values{0, 1, 2, 3, 4, 5};
  std::array<Lender, 4> lenders;
  Tensor middle = borrowed(lenders[0], &values[2], 2);
  const Tensor front = borrowed(lenders[1], values.data(), 3), back = borrowed(lenders[2], &values[4], 2);
  const Tensor w = ones({2}).requires_grad(true);
  Tensor y = sum(w * middle);
  back += 1;
  EXPECT_CLOSE(grad(y, {w}, {.retain_graph = true})[0], {2, 3});
  front += 1;
  EXPECT_REFUSED(backward(y), "changed in place");
  EXPECT_REFUSED(borrowed(lenders[3], values.data(), 6), "overlaps two tensors");
  middle = y = Tensor();
  EXPECT_CLOSE(front, {1, 2, 3});
  EXPECT_EQ(lenders[0].returns, 1);
  EXPECT_EQ(lenders[1].returns + lenders[3].returns, 0);
}

TEST(DLPackImport, WhatIsRefusedStaysTheCallers) {
  std::array<int64_t, 2> backwards{-2, 1};
  const std::map<std::string, std::function<void(DLTensor&)>> faults{
      {"negative stride", [&](DLTensor& x) { x.strides = backwards.data(); }},
      {"no dtype with code 5", [](DLTensor& x) { x.dtype.code = kDLComplex; }},
      {"not aligned", [](DLTensor& x) { x.byte_offset = 1; }},
      {"neither the CPU nor CUDA", [](DLTensor& x) { x.device.device_type = kDLMetal; }}};
  for (const auto& fault : faults) {
    Lender lender;
    fault.second(lender.managed.dl_tensor);
    EXPECT_REFUSED(from_dlpack(&lender.managed), fault.first);
    EXPECT_EQ(lender.returns, 0);
  }
}

}  // namespace
}  // namespace lacuna::test
