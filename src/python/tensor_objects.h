#pragma once

#include <Python.h>

namespace at {
class Tensor;
}

namespace strop {

/// The tensor in a Python object, or null if it holds none.
const at::Tensor* tensor_in(PyObject* object);

/// A new reference.
PyObject* object_of(const at::Tensor& tensor);

}  // namespace strop
