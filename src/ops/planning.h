#pragma once

#include <functional>
#include <span>

#include "base/layout.h"
#include "base/team.h"
#include "graph/graph.h"
#include "kernels/matrix.h"

namespace strop {

/// A place in one of a call's buffers, whose addresses are only known when it runs.
struct Address {
  int buffer = -1;  ///< -1 is the null address.
  int64_t bytes = 0;
};

struct Tensor : Layout {
  DType dtype = DType::f32;
  Address address;
  bool is_ragged = false;  ///< Its size is given as 0; `Call::length` has the true one.
  /// A size follows the length of a KV cache. It is given as in the call that was planned, and the
  /// strides mean nothing; `Late::now` has both.
  bool is_loose = false;

  /// Other elements of the same buffer, starting `offset` elements on.
  Tensor view(Layout layout, int64_t offset = 0) const {
    return {std::move(layout), dtype, {address.buffer, address.bytes + offset * size_of(dtype)}};
  }
  /// Throws if the range is out of bounds.
  Tensor slice(int64_t dim, int64_t start, int64_t length, int64_t step = 1) const;
  /// Throws unless it has this type and, if one is given, this rank.
  const Tensor& expect(DType type, int64_t dimensions = -1) const;
  const Tensor& expect(DType type, const Dims& expected) const;
  /// The same, for float32 or either type of half precision.
  const Tensor& expect_real(int64_t dimensions = -1) const {
    return expect(real_type(), dimensions);
  }
  const Tensor& expect_real(const Dims& expected) const { return expect(real_type(), expected); }

 private:
  DType real_type() const { return is_real(dtype) ? dtype : DType::f32; }
};

/// What is only known while a call runs. Only the thread that leads the team may use it.
class Late {
 public:
  virtual ~Late() = default;
  virtual std::span<Number> symbols() = 0;
  virtual int64_t length(int buffer) const = 0;
  virtual uint64_t draw_seed() = 0;
  /// Gives a ragged result its memory.
  virtual std::byte* allocate(const Tensor& ragged, int64_t length) = 0;
  /// A tensor that may be loose, as it is in this call.
  virtual const Tensor& now(const Tensor& tensor) const = 0;
  /// The same, with the elements of its last dimension adjacent if it is loose.
  virtual const Tensor& rows_now(const Tensor& tensor) = 0;
  /// Gives a KV cache its memory, for `length` positions. Returns whether the first of them are
  /// those of `past` already, which is null unless it lies as the cache does.
  virtual bool grow(const Tensor& cache, int64_t length, const Tensor* past) = 0;
};

/// What a kernel is given when it runs.
struct Call {
  std::byte* const* buffers;
  const Team& team;
  Late* late = nullptr;  ///< Null while constants are folded, when nothing is late.
  kernels::Arithmetic float32_products = kernels::Arithmetic::highest;

  /// The number of elements of a tensor that may be ragged.
  int64_t length(const Tensor& tensor) const {
    return tensor.is_ragged ? late->length(tensor.address.buffer) : tensor.count();
  }

  template <class T>
  T* at(Address address, int64_t offset = 0) const {
    if (address.buffer < 0 || buffers[address.buffer] == nullptr) return nullptr;
    return reinterpret_cast<T*>(buffers[address.buffer] + address.bytes) + offset;
  }
  kernels::Reals reals(const Tensor& tensor) const {
    return {at<std::byte>(tensor.address), tensor.dtype};
  }
  /// The first matrix in its last two dimensions.
  kernels::Matrix matrix(const Tensor& tensor) const {
    return {at<std::byte>(tensor.address), tensor.strides[tensor.rank() - 2], tensor.strides.back(),
            tensor.dtype};
  }
};

/// Runs on many threads at once and must not allocate: all its state is settled when it is made.
using Kernel = std::function<void(const Call&)>;

/// What an op sees while it is planned for one set of sizes.
class Planning {
 public:
  virtual ~Planning() = default;

  virtual std::span<const Number> symbols() const = 0;
  /// Where a value lies. It stays there until the node's last kernel has run.
  virtual Tensor read(const Value* value) = 0;
  /// New memory with a dense layout: a temporary, unless it is passed to `define`.
  virtual Tensor allocate(DType dtype, Layout layout) = 0;
  /// Defines a ragged result, for its kernel to allocate.
  virtual Tensor ragged_result(const Value* value) = 0;
  /// Defines a KV cache with this layout, for its kernel to grow.
  virtual Tensor cache_result(const Value* /*value*/, const Layout& /*layout*/) {
    fail("a cache can only grow in a call");
  }
  /// `cycles` is a rough cost, and `scratch_bytes` what each member of the team needs.
  virtual void emit(Kernel kernel, double cycles, int64_t scratch_bytes = 0) = 0;

  /// Says where a result lies. Throws if that is not of the result's declared type.
  void define(const Value* value, Tensor tensor);

  Tensor read(const Argument& argument) { return read(argument.value()); }
  /// A vector, ragged or not, with its elements adjacent.
  Tensor read_vector(const Argument& argument);
  int64_t integer(const Argument& argument) const;
  double real(const Argument& argument) const;
  Dims integers(const Shape& shape) const;
  Dims sizes(const Value* value) const;

  /// Allocates and defines a result, with its dimensions in this order, or else contiguous.
  Tensor result(const Value* value, const Dims& order);
  Tensor result(const Value* value) { return result(value, natural_order(value->rank())); }

  /// The types are the same, or both real.
  void copy(const Tensor& from, const Tensor& to);
  /// Copies `inside` to `to`, `before[d]` elements along each dimension d, and `border` around it.
  void pad(const Tensor& inside, const Dims& before, const Tensor& border, const Tensor& to);
  /// A tensor with no dimensions.
  Tensor scalar(DType dtype, Number value);

  // These copy only if they have to.
  Tensor laid_out(const Tensor& tensor, const Layout& layout);
  Tensor dense(const Tensor& tensor, const Dims& order);
  Tensor contiguous(const Tensor& tensor) { return dense(tensor, natural_order(tensor.rank())); }
  Tensor reshaped(const Tensor& tensor, const Dims& sizes);
  /// From one real type to another. It is then dense in this order.
  Tensor converted(const Tensor& tensor, DType dtype, const Dims& order);
  /// Keeps the order, or, if the type is right, the tensor itself.
  Tensor converted(const Tensor& tensor, DType dtype) {
    return tensor.dtype == dtype ? tensor : converted(tensor, dtype, tensor.order());
  }
  /// Makes the elements of the last dimension adjacent.
  Tensor with_rows(const Tensor& tensor);

 protected:
  virtual void record(const Value* value, Tensor tensor) = 0;
};

/// Writes a number as one element of a computable type, wrapping as a cast between tensors does.
void store_number(DType dtype, const Number& value, std::byte* to);

}  // namespace strop
