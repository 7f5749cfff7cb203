#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "lacuna/tensor/device.h"
#include "lacuna/tensor/dtype.h"
#include "lacuna/tensor/error.h"
#include "lacuna/tensor/shape.h"

namespace lacuna {
namespace detail {
struct TensorImpl;
struct TensorAccess;

/// What stands between a tensor's square brackets, and the line where it does.
struct Subscript {
  Subscript(std::integral auto index, const char* in = __builtin_FILE(), int at = __builtin_LINE())
      : begin(static_cast<std::int64_t>(index)), file(in), line(at) {}
  Subscript(std::integral auto first, std::integral auto stop, std::int64_t by = 1, const char* in = __builtin_FILE(),
            int at = __builtin_LINE())
      : is_range(true),
        begin(static_cast<std::int64_t>(first)),
        end(static_cast<std::int64_t>(stop)),
        step(by),
        file(in),
        line(at) {}

  bool is_range = false;
  std::int64_t begin, end = 0, step = 1;
  const char* file;
  int line;
};

}  // namespace detail

struct TensorOptions {
  TensorOptions(DType type = DType::f32, Device place = Device::cpu()) : dtype(type), device(place) {}
  TensorOptions(Device place) : TensorOptions(DType::f32, place) {}

  DType dtype;
  Device device;
};

/// A handle to a strided array. Copying the handle shares the elements and the gradient.
class Tensor {
 public:
  /// An undefined tensor, which stands for "absent".
  Tensor() = default;
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) noexcept = default;
  ~Tensor() = default;

  /// Makes a variable a handle to another tensor.
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & noexcept = default;
  /// Assigning to a temporary, as in `select(x, 0, 1) = y` or `w.grad() = g`, copies the values in, as copy_ does.
  Tensor& operator=(const Tensor& source) &&;

  /// Views along dimension 0: `x[i]` is select(x, 0, i), and `x[{begin, end}]` or `x[{begin, end, step}]` a slice.
  Tensor operator[](const detail::Subscript& subscript) const;

  bool defined() const { return impl_ != nullptr; }
  Shape shape() const;
  /// In elements; 0 along a broadcast dimension.
  Shape strides() const;
  /// The number of dimensions.
  int dim() const;
  std::int64_t size(int dim) const;
  std::int64_t numel() const;
  DType dtype() const;
  Device device() const;
  TensorOptions options() const { return {dtype(), device()}; }
  bool is_contiguous() const;

  /// False for an undefined tensor.
  bool requires_grad() const;
  /// Makes a leaf learnable or freezes it, and returns it. Its gradient and its hooks stay.
  Tensor requires_grad(bool on) const;
  /// Whether no recorded op produced it.
  bool is_leaf() const;
  /// Undefined until a gradient arrives. An Error on a non-leaf that does not retain it.
  Tensor grad() const;
  /// Gives a leaf a copy of this gradient, which has its shape, dtype and device, in place of any that it has.
  void set_grad(const Tensor& gradient) const;
  /// Makes grad() undefined again.
  void zero_grad() const;
  /// Makes backward() keep this tensor's gradient although it is not a leaf.
  void retain_grad() const;

  /// The only element, converted.
  template <class T>
  T item() const {
    detail::Stored<T> value{};
    read(detail::dtype_of<T>(), &value, 1);
    return static_cast<T>(value);
  }

  /// The elements in row-major order, converted, from any device.
  template <class T>
  std::vector<T> to_vector() const {
    std::vector<detail::Stored<T>> values(checked_length(sizeof(detail::Stored<T>)));
    read(detail::dtype_of<T>(), values.data(), numel());
    if constexpr (std::same_as<T, detail::Stored<T>>) {
      return values;
    } else {
      return std::vector<T>(values.begin(), values.end());
    }
  }

  /// The elements of a contiguous tensor on its own device, for custom kernels. T must be the dtype's C++ type;
  /// any two-byte type that is not a signed integer stands for f16 and bf16.
  template <class T>
  T* data() const {
    if constexpr (sizeof(T) == 2 && !std::is_signed_v<T>) {
      return static_cast<T*>(checked_data(dtype() == DType::bf16 ? DType::bf16 : DType::f16));
    } else {
      static_assert(sizeof(T) == element_size(detail::dtype_of<std::remove_const_t<T>>()), "no dtype has this type");
      return static_cast<T*>(checked_data(detail::dtype_of<std::remove_const_t<T>>()));
    }
  }

  /// The address of the first element, whatever the dtype and strides.
  void* data_ptr() const;

  /// Whether both are handles to one tensor.
  bool is_same(const Tensor& other) const { return impl_ == other.impl_; }

 private:
  friend struct detail::TensorAccess;

  const detail::TensorImpl& impl() const;
  void read(DType type, void* destination, std::int64_t count) const;
  std::size_t checked_length(std::size_t element_bytes) const;
  void* checked_data(DType type) const;

  std::shared_ptr<detail::TensorImpl> impl_;
};

/// Tensors by name. Where a std::map would drop a tensor because another has its name, as when two modules'
/// parameters() are merged, this throws an Error. `[]` still replaces a tensor, and try_emplace keeps the first.
class TensorMap : public std::map<std::string, Tensor> {
 public:
  TensorMap() = default;
  TensorMap(std::initializer_list<value_type> named) : TensorMap(named.begin(), named.end()) {}
  TensorMap(std::same_as<map> auto other) : map(std::move(other)) {}
  template <class Iterator>
  TensorMap(Iterator first, Iterator last) {
    for (; first != last; ++first) insert(*first);
  }

  /// Adds all of the other's tensors, with the prefix before their names, or else none.
  void merge(const TensorMap& other, const std::string& prefix = "");

  std::pair<iterator, bool> insert(const value_type& named);
  iterator insert(const_iterator /*hint*/, const value_type& named) { return insert(named).first; }
  void insert(node_type&& node) { emplace(node.key(), node.mapped()); }
  void insert(std::initializer_list<value_type> named) { merge(named); }
  template <class Iterator>
  void insert(Iterator first, Iterator last) {
    merge(TensorMap(first, last));
  }
  template <class... Parts>
  std::pair<iterator, bool> emplace(const Parts&... parts) {
    return insert(value_type(parts...));
  }
};

/// Prints the values, shortened in the middle when there are many, then the shape, dtype and device.
std::ostream& operator<<(std::ostream& stream, const Tensor& tensor);

}  // namespace lacuna
