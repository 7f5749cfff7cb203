// Matrix Market, and NumPy's and SciPy's files.

#include <fstream>

#include "tests/support/checks.h"

namespace lacuna::test {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

Tensor read_matrix(const std::string& text, DType dtype = DType::f64) {
  return to_dense(load_matrix_market(file_holding("%%MatrixMarket " + text), dtype));
}

TEST(MatrixMarket, ReadsEveryFormAndSymmetry) {
  EXPECT_CLOSE(read_matrix("matrix coordinate real general\n2 2 3\n1 2 2\n2 1 4\n1 2 3\n"), {0, 5, 4, 0});
  EXPECT_CLOSE(read_matrix("matrix coordinate pattern symmetric\n2 2 2\n1 1\n2 1\n"), {1, 1, 1, 0});
  EXPECT_CLOSE(read_matrix("matrix coordinate integer skew-symmetric\n2 2 1\n2 1 3\n"), {0, -3, 3, 0});
  EXPECT_CLOSE(read_matrix("matrix array real general\n2 2\n1\n2\n3\n4\n"), {1, 3, 2, 4});
  EXPECT_CLOSE(read_matrix("matrix array real symmetric\n2 2\n1\n2\n3\n"), {1, 2, 2, 3});
  EXPECT_CLOSE(read_matrix("matrix array real skew-symmetric\n3 3\n1\n2\n3\n"), {0, -1, -2, 1, 0, -3, 2, 3, 0});
  EXPECT_CLOSE(read_matrix("vector coordinate real general\n3 1\n2 7\n"), {0, 7, 0});
}

TEST(MatrixMarket, ReadsFilesAsPeopleSaveThem) {
  const std::string text =
      "\xef\xbb\xbf%%matrixmarket MATRIX Coordinate REAL General\r\n% note\r\n\r\n 1\t3  3\r\n1 1 0.5" +
      std::string(40, '0') + "\r\n\r\n1 2 +1.5D+1\r\n1 3 1e-999";
  const CsrTensor matrix = load_matrix_market(file_holding(text));
  EXPECT_CLOSE(matrix.values(), {0.5, 15, 0});
}

TEST(MatrixMarket, ATinyValueRoundsToZeroAndKeepsItsEntry) {
  const std::string text = "%%MatrixMarket matrix coordinate real general\n1 1 1\n1 1 1e-60\n";
  EXPECT_EQ(load_matrix_market(file_holding(text)).values().to_vector<double>(), std::vector{0.0});
  EXPECT_EQ(load_matrix_market(file_holding(text), DType::f64).values().to_vector<double>(), std::vector{1e-60});
}

TEST(MatrixMarket, ErrorsNameTheFileAndTheLine) {
  EXPECT_REFUSED(read_matrix("matrix coordinate real general\n2 2 2\n1 1 1\n"), "given", "line 3", "1 of its 2");
  EXPECT_REFUSED(read_matrix("matrix coordinate real general\n2 2 1\n1 1 1\n2 2 1\n"), "line 4", "more than");
  EXPECT_REFUSED(read_matrix("matrix coordinate real general\n2 2 1\n0 1 1\n"), "line 3", "the row is 0");
  EXPECT_REFUSED(read_matrix("matrix coordinate real general\n2 2 1\n1 1 1,5\n"), "line 3", "1,5");
  EXPECT_REFUSED(read_matrix("matrix coordinate real general\n2 2 1\n1 1 1 2\n"), "line 3", "more on it");
  EXPECT_REFUSED(read_matrix("matrix coordinate real general\n2 2 99999999999999\n"), "0 of its");
  EXPECT_REFUSED(read_matrix("matrix coordinate real symmetric\n2 3 0\n"), "square");
  EXPECT_REFUSED(read_matrix("matrix coordinate complex general\n"), "complex");
  EXPECT_REFUSED(read_matrix("matrix array real general\n1 1\n1e60\n", DType::f32), "too large for f32");
  EXPECT_REFUSED(read_matrix("matrix array real general\n1 1\n1.5\n", DType::i32), "does not fit i32");
  EXPECT_REFUSED(load_matrix_market(file_holding("")), "line 1", "Matrix Market");
}

TEST(SparseFiles, ComeBackExactly) {
  const Pattern pattern = patterns::random(20, 30, 0.2);
  const fs::path path = fresh_folder() / "matrix";
  for (const CsrTensor& matrix :
       {CsrTensor(pattern, exp(50 * randn({pattern.nnz()}, DType::f64))), CsrTensor(pattern, randn({pattern.nnz()})),
        CsrTensor(pattern, randint(INT64_MIN / 2, INT64_MAX / 2, {pattern.nnz()})), to_csr(zeros({3, 4}))}) {
    save_matrix_market(path, matrix);
    EXPECT_TRUE(equal(load_matrix_market(path, matrix.dtype()), matrix));
    save_sparse_npz(path, matrix, {.compress = true});
    EXPECT_TRUE(equal(load_sparse_npz(path), matrix));
  }
  save_matrix_market(path, pattern);
  EXPECT_TRUE(equal(load_matrix_market(path).pattern(), pattern));
  EXPECT_REFUSED(save_matrix_market(path, unsqueeze(pattern, 0)), "one matrix");
}

Tensor read_array(const std::string& type, const std::string& rest, const std::string& data) {
  const std::string header = "{'descr': " + type + ", 'fortran_order': " + rest + "}\n";
  return load_npy(file_holding("\x93NUMPY\x02\0"s + static_cast<char>(header.size()) + "\0\0\0"s + header + data));
}

TEST(Npy, ReadsAnyByteOrderLayoutAndWholeNumberType) {
  EXPECT_CLOSE(read_array("'>f4'", "False, 'shape': ()", "\x3f\xc0\0\0"s), std::vector{1.5});
  EXPECT_CLOSE(read_array("'|i1'", "True, 'shape': (2L, 3L)", "\1\2\3\4\5\xff"), {1, 3, 5, 2, 4, -1});
  EXPECT_CLOSE(read_array("'>u2'", "False, 'shape': (2,)", "\xff\xfe\0\1"s), {65534, 1});
  EXPECT_CLOSE(read_array("'|b1'", "False, 'shape': (2,)", "\7\0"s), {1, 0});
}

TEST(Npy, RefusesWhatItCannotHold) {
  EXPECT_REFUSED(read_array("'|O'", "False, 'shape': (1,)", ""), "given", "pickled");
  EXPECT_REFUSED(read_array("'<c8'", "False, 'shape': (1,)", ""), "c8");
  EXPECT_REFUSED(read_array("[('a', '<f4')]", "False, 'shape': (1,)", ""), "records");
  EXPECT_REFUSED(read_array("'<u8'", "False, 'shape': (1,)", std::string(8, '\xff')), "does not fit");
  EXPECT_REFUSED(read_array("'<f4'", "False, 'shape': (1000000000000,)", "1234"), "truncated");
  EXPECT_REFUSED(read_array("'<f4'", "False, 'shape': (-1,)", ""), "malformed");
  EXPECT_REFUSED(load_npy(file_holding("not an array")), "not a .npy");
}

TEST(Npz, ComesBackWholeOrByName) {
  const fs::path path = fresh_folder() / "arrays";
  TensorMap saved{{"a", tensor(true)}, {"b", tensor({2, 3})}, {"猫/empty", zeros({0, 2})}};
  for (const DType dtype : {DType::f64, DType::f32, DType::f16, DType::i64, DType::u8})
    saved[printed(dtype)] = transpose(to(rand({3, 4}) * 99, dtype), 0, 1);
  for (const bool compress : {false, true}) {
    save_npz(path, saved, {compress});
    const TensorMap loaded = load_npz(path);
    ASSERT_EQ(loaded.size(), saved.size());
    for (const auto& [name, x] : saved) EXPECT_TRUE(equal(loaded.at(name), x)) << name;
    EXPECT_CLOSE(load_npz(path, "b"), {2, 3});
    EXPECT_REFUSED(load_npz(path, "c"), "no array named c");
  }
  save_npz(path, {});
  EXPECT_TRUE(load_npz(path).empty());
  save_npy(path, full({1}, 1.5, DType::bf16));
  EXPECT_TRUE(equal(load_npy(path), tensor({1.5F})));
}

TEST(Npz, DamageIsAnError) {
  const fs::path path = fresh_folder() / "arrays";
  save_npz(path, {{"x", ones({1000})}});
  EXPECT_REFUSED(load_sparse_npz(path), "arrays", "format");
  std::fstream(path, std::ios::in | std::ios::out | std::ios::binary).seekp(2000).put('!');
  EXPECT_REFUSED(load_npz(path), "array x", "CRC");
  fs::resize_file(path, 3000);
  EXPECT_REFUSED(load_npz(path), "not a whole .npz");
}

}  // namespace
}  // namespace lacuna::test
