// Kept apart because its one header is slow to compile.
#include "python/tensor_objects.h"

#include <torch/csrc/autograd/python_variable.h>

namespace strop {

const at::Tensor* tensor_in(PyObject* object) {
  return THPVariable_Check(object) ? &THPVariable_Unpack(object) : nullptr;
}

PyObject* object_of(const at::Tensor& tensor) { return THPVariable_Wrap(tensor); }

}  // namespace strop
