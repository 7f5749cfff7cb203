#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <numeric>
#include <set>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using Numbers = std::vector<int32_t>;

LACUNA_DEVICE_SUITE(BatchesOnDevice);

Numbers numbers(const Tensor& x) { return x.to_vector<int32_t>(); }

Numbers counting(int first, int count) {
  Numbers all(count);
  std::iota(all.begin(), all.end(), first);
  return all;
}

Numbers sorted(Numbers list) {
  std::ranges::sort(list);
  return list;
}

void write_tokens(const fs::path& path, int64_t vocabulary, const std::vector<Numbers>& pieces) {
  TokenWriter writer(path, vocabulary);
  for (const Numbers& piece : pieces) writer.append(piece);
  writer.commit();
}

TEST(TokenFiles, AreNumPysInTheFewestBits) {
  const fs::path path = fresh_folder() / "tokens.npy";
  for (const int last : {65535, 65536}) {
    write_tokens(path, last + 1, {{3, last}, {}, {0}});
    EXPECT_EQ(fs::file_size(path), 128 + 3 * (last == 65535 ? 2 : 4));
    EXPECT_THAT(numbers(load_npy(path)), ElementsAre(3, last, 0));
    EXPECT_THAT(numbers(TokenList(path).slice(1, 3).slice(0, 1).read()), ElementsAre(last));
  }
  for (const DType dtype : {DType::u8, DType::i32, DType::i64}) {
    const Tensor list = to(tensor({200, 1}), dtype);
    save_npy(path, list);
    EXPECT_THAT(numbers(TokenList(path).read()), ElementsAre(200, 1));
    EXPECT_THAT(numbers(TokenList(list).read()), ElementsAre(200, 1));
  }
}

TEST(TokenFiles, MayHaveNoHeader) {
  const fs::path path = file_holding("\x01\xff\x02\x03");
  EXPECT_THAT(numbers(TokenList(path, 1).read()), ElementsAre(1, 255, 2, 3));
  EXPECT_THAT(numbers(TokenList(path, 2).read()), ElementsAre(0xff01, 0x0302));
  EXPECT_THAT(numbers(TokenList(path, 4).read()), ElementsAre(0x0302ff01));
}

TEST(TokenFiles, ThatAreNotListsOfTokensAreRefused) {
  EXPECT_REFUSED(TokenList(file_holding("")), "given", "empty");
  EXPECT_REFUSED(TokenList(file_holding("a plain text")), "given", "not a .npy file");
  EXPECT_REFUSED(TokenList(file_holding("odd"), 2), "3 bytes");
  EXPECT_REFUSED(TokenList(file_holding("odd"), 3), "token_bytes");
  EXPECT_REFUSED(TokenList(file_holding("\xff\xff\xff\xff"), 4).read(), "given", "token 0 is 4294967295");
  EXPECT_REFUSED(TokenList(tensor({1, -2})).read(), "token 1 is -2");
  EXPECT_REFUSED(TokenList(ones({2})), "whole numbers");
  EXPECT_REFUSED(TokenList(arange(3)).slice(2, 4), "from 2 to 4");
  const fs::path path = fresh_folder() / "tokens.npy";
  EXPECT_REFUSED(TokenList(path), "tokens.npy", "No such file");
  for (const Tensor& other : {ones({2}), ones({2, 2}, DType::i32)}) {
    save_npy(path, other);
    EXPECT_REFUSED(TokenList(path), "not a list of whole numbers");
  }
  write_tokens(path, 5000, {counting(0, 5000)});
  EXPECT_REFUSED(TokenList(path, 2), "leave out token_bytes");
  TokenBatches batches(TokenList(path), {.length = 8});
  fs::resize_file(path, 200);
  EXPECT_REFUSED(batches.next(), "tokens.npy", "cut short");
  EXPECT_EQ(batches.position(), 0);
  EXPECT_REFUSED(TokenList(path), "truncated");
}

TEST(TokenFiles, StayWholeIfWritingFails) {
  const fs::path path = fresh_folder() / "tokens.npy";
  write_tokens(path, 10, {{1, 2}});
  TokenWriter writer(path, 10);
  EXPECT_REFUSED(writer.append(Numbers{10}), "token 10", "vocabulary of 10");

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{1000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const testing::AssertionResult refused = refuses([&] { writer.append(Numbers(100000)); }, {"cannot write"});
  setrlimit(RLIMIT_FSIZE, &usual);
  static_cast<void>(std::signal(SIGXFSZ, handler));

  EXPECT_TRUE(refused);
  EXPECT_REFUSED(writer.commit(), "failed");
  EXPECT_THAT(numbers(TokenList(path).read()), ElementsAre(1, 2));
}

TEST(TokenFiles, MayBeLargerThanMemory) {
  constexpr int64_t kBytes = int64_t{1} << 38;  // All but its end is a hole.
  const fs::path path = file_holding("");
  std::ofstream(path).seekp(kBytes - 4) << "abcd";
  const TokenList tokens(path, 1);
  fs::remove(path);
  EXPECT_EQ(numbers(TokenBatches(tokens, {.length = 4}, {.batch_size = 8}).next().tokens), Numbers(32));
  TokenBatches in_order(tokens, {.length = 4}, {.shuffle = false});
  in_order.seek(in_order.epoch_size() - 1);
  EXPECT_THAT(numbers(in_order.next().targets), ElementsAre('b', 'c', 'd', -100));
  EXPECT_REFUSED(tokens.read(), "memory");
}

TEST(TokenBatches, InOrderMarkDocumentsAndPadTheEnd) {
  TokenBatches batches(TokenList(tensor({0, 5, 0, 6, 7, 8, 0, 0, 9, 4, 3})), {.length = 4, .separator = 0},
                       {.batch_size = 2, .shuffle = false, .epochs = 1});
  const TokenBatch first = batches.next(), last = batches.next();
  EXPECT_THAT(numbers(first.tokens), ElementsAre(0, 5, 0, 6, 7, 8, 0, 0));
  EXPECT_THAT(numbers(first.targets), ElementsAre(5, 0, 6, 7, 8, 0, 0, 9));
  EXPECT_THAT(numbers(first.begins), ElementsAre(0, 0, 2, 2, 0, 0, 2, 3));
  EXPECT_EQ(last.tokens.shape(), Shape(1, 4));
  EXPECT_THAT(numbers(last.targets), ElementsAre(4, 3, -100, -100));
  EXPECT_THAT(numbers(last.begins), ElementsAre(0, 0, 2, 2));
  EXPECT_TRUE(batches.done());
  EXPECT_REFUSED(batches.next(), "epochs are over");
}

TEST(TokenBatches, HaveEachTargetOnceInAnEpochAndCutElsewhereInTheNext) {
  for (const int size : {2, 5, 9, 103}) {
    const int windows = (size + 6) / 8;
    TokenBatches batches(TokenList(arange(size)), {.length = 8}, {.batch_size = windows, .seed = 3});
    std::set<Numbers> cuts;
    for (int epoch = 0; epoch < 4; ++epoch) {
      const TokenBatch batch = batches.next();
      const Numbers tokens = numbers(batch.tokens), targets = numbers(batch.targets), begins = numbers(batch.begins);
      Numbers seen;
      for (int at = 0; at < 8 * windows; ++at) {
        if (targets[at] == -100) continue;
        seen.push_back(targets[at]);
        EXPECT_EQ(targets[at], tokens[at] + 1);
        EXPECT_EQ(begins[at], std::max(0, at % 8 - tokens[at]));
      }
      EXPECT_EQ(sorted(seen), counting(1, size - 1));
      cuts.insert(sorted(numbers(select(batch.tokens, 1, 0))));
    }
    EXPECT_EQ(cuts.size() > 1, size > 2);
  }
}

TEST(RowBatches, ComeInAnOrderOfTheSeedAndTheEpoch) {
  const auto two_epochs = [](std::uint64_t seed) {
    return split(RowBatches({arange(50)}, {.batch_size = 100, .seed = seed}).next()[0], 50);
  };
  const Tensors epochs = two_epochs(1);
  for (const Tensor& order : epochs) EXPECT_EQ(sorted(numbers(order)), counting(0, 50));
  EXPECT_NE(numbers(epochs[0]), numbers(epochs[1]));
  EXPECT_NE(numbers(epochs[0]), numbers(two_epochs(2)[0]));
  EXPECT_EQ(numbers(epochs[1]), numbers(two_epochs(1)[1]));
  // A saved position means this order.
  EXPECT_THAT(numbers(epochs[1][{0, 6}]), ElementsAre(21, 1, 38, 13, 9, 41));
}

TEST(RowBatches, OfRanksAreThePartsOfOneProcesssBatch) {
  RowBatches whole({arange(7)}, {.batch_size = 6, .epochs = 2});
  std::vector<RowBatches> ranks;
  for (const int rank : {0, 1, 2})
    ranks.push_back(RowBatches({arange(7)}, {.batch_size = 2, .epochs = 2, .rank = rank, .ranks = 3}));
  int batches = 0;
  for (; !whole.done(); ++batches) {
    const Tensor expected = whole.next()[0];
    EXPECT_TRUE(equal(cat({ranks[0].next()[0], ranks[1].next()[0], ranks[2].next()[0]}), expected));
    for (const RowBatches& rank : ranks) EXPECT_EQ(rank.position(), whole.position());
  }
  EXPECT_EQ(batches, 3);
  EXPECT_TRUE(ranks[0].done());
}

TEST(TokenBatches, GoOnFromACheckpointWithAnyBatchSize) {
  const fs::path path = fresh_folder() / "run.safetensors";
  const nn::Linear model(1, 1);
  TokenBatches whole(TokenList(arange(30)), {.length = 4}, {.batch_size = 6, .seed = 5});
  whole.next();
  save_checkpoint(path, model, nn::SGD(model.parameters()), {.data_position = whole.position()});
  TokenBatches resumed(TokenList(arange(30)), {.length = 4}, {.batch_size = 3, .seed = 5});
  resumed.seek(load_checkpoint(path).data_position);
  EXPECT_TRUE(equal(cat({resumed.next().targets, resumed.next().targets}), whole.next().targets));
}

TEST(Batches, RefuseBadSettings) {
  const TokenList tokens(arange(9));
  EXPECT_REFUSED(RowBatches({}), "no tensors");
  EXPECT_REFUSED(RowBatches({ones({0, 2})}), "no rows");
  EXPECT_REFUSED(RowBatches({ones({3, 2}), ones({2})}), "[3, 2] and [2]");
  EXPECT_REFUSED(TokenBatches(tokens, {}), "TokenBatches", "length");
  EXPECT_REFUSED(TokenBatches(tokens, {4, -1}), "separator");
  EXPECT_REFUSED(TokenBatches(tokens.slice(0, 1), {4}), "only 1");
  EXPECT_REFUSED(TokenBatches(tokens, {4}, {.batch_size = 0}), "batch_size");
  EXPECT_REFUSED(TokenBatches(tokens, {4}, {.epochs = INT64_MAX}), "epochs");
  EXPECT_REFUSED(TokenBatches(tokens, {4}, {.rank = 2, .ranks = 2}), "no rank 2 of 2");
  EXPECT_REFUSED(TokenBatches(tokens, {4}, {.epochs = 1}).seek(3), "from 0 to 2");
  EXPECT_REFUSED(TokenBatches(tokens, {INT32_MAX}, {.batch_size = 1 << 20}).next(), "memory");
}

TEST_P(BatchesOnDevice, RowsFeedACapturedStep) {
  const Tensor labels = arange(11, {DType::i64, device()}), inputs = to(stack({labels, 2 * labels}, 1), DType::f32);
  RowBatches batches({inputs, to(labels, Device::cpu())}, {.batch_size = 2, .epochs = 1});
  CapturedStep step(device(), [](const Tensor& x, const Tensor& y) { return sum(sum(x, 1) * to(y, DType::f32)); });
  double total = 0;
  while (!batches.done()) {
    const Tensors batch = batches.next();
    total += step(batch[0], batch[1]).item<double>();
  }
  EXPECT_EQ(total, 3 * 385);  // The squares up to 10.
}

TEST_P(BatchesOnDevice, PackedDocumentsStayApartInACapturedStep) {
  // All the tokens of a document but its separator are alike, so their mean shows a leak.
  TokenBatches batches(TokenList(tensor({0, 1, 1, 1, 0, 2, 0, 3, 3, 3, 3, 0, 4, 4})), {6, 0}, {.batch_size = 2});
  CapturedStep step(device(), [](const Tensor& tokens, const Tensor& begins) {
    const Tensor v = reshape(to(tokens, DType::f32), {2, 1, 6, 1}), ends = arange(1, 7, 1, begins.options());
    return attention(zeros_like(v), zeros_like(v), v, Selection::ranges(unsqueeze(begins, 1), ends));
  });
  for (int call = 0; call < 5; ++call) {
    const TokenBatch batch = batches.next();
    const Numbers tokens = numbers(batch.tokens), begins = numbers(batch.begins);
    std::vector<double> expected;
    for (int at = 0; at < 12; ++at) {
      const int count = at % 6 - begins[at] + 1;
      expected.push_back(tokens[at] * (tokens[at - count + 1] == 0 ? 1 - 1.0 / count : 1));
    }
    EXPECT_CLOSE(step(batch.tokens, batch.begins), expected);
  }
  if (device().is_cpu()) return;
  CapturedStep inside(device(), [&] { return batches.next().tokens; });
  EXPECT_REFUSED((inside(), inside()), "taking the next batch");
}

}  // namespace
}  // namespace lacuna::test
