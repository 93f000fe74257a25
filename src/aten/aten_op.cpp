#include "aten/aten_op.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>

#include "aten/aten_memory.h"

namespace strop {
namespace {

/// An opaque tensor's strides are not planned, so a view of one may have to copy.
std::string op_to_run(const std::string& op) {
  return op == "aten.view.default" || op == "aten._unsafe_view.default" ? "aten.reshape.default"
                                                                        : op;
}

c10::OperatorHandle find_op(const std::string& name) {
  const size_t first = name.find('.');
  const size_t last = name.rfind('.');
  const std::string overload = name.substr(last + 1);
  const auto handle = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, first) + "::" + name.substr(first + 1, last - first - 1),
       overload == "default" ? "" : overload});
  if (!handle) fail("ATen's dispatcher has no such op");
  require(!handle->schema().is_mutable(), "it writes to its arguments");
  return *handle;
}

c10::IValue from_name(const std::string& name, const c10::Type& type) {
  using c10::MemoryFormat;
  switch (type.kind()) {
    case c10::TypeKind::ScalarTypeType: return c10::getStringToDtypeMap().at(name);
    case c10::TypeKind::DeviceObjType: return c10::Device(name);
    case c10::TypeKind::LayoutType:
      require(name == "strided" || name == "sparse_coo", "the layout ", name, " is not supported");
      return name == "strided" ? c10::kStrided : c10::kSparse;
    case c10::TypeKind::MemoryFormatType:
      return name == "contiguous_format" ? MemoryFormat::Contiguous
             : name == "channels_last"   ? MemoryFormat::ChannelsLast
             : name == "preserve_format" ? MemoryFormat::Preserve
                                         : MemoryFormat::ChannelsLast3d;
    default: return name;
  }
}

c10::IValue from_scalar(const c10::Scalar& number, const c10::Type& type) {
  switch (type.kind()) {
    case c10::TypeKind::TensorType: {
      // Python's numbers take part in type promotion as "wrapped" tensors.
      at::Tensor tensor = at::scalar_tensor(number, at::dtype(number.type()));
      tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
      return tensor;
    }
    case c10::TypeKind::FloatType:
    case c10::TypeKind::SymFloatType: return number.toDouble();
    case c10::TypeKind::BoolType:
    case c10::TypeKind::SymBoolType: return number.toBool();
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType: return number.toLong();
    default: return number;
  }
}

/// Turns a node's arguments into what the schema asks for.
class Converter {
 public:
  Converter(const ForeignCall& call, const AtenMemory& memory, std::span<const Number> symbols)
      : next_(call.inputs.begin()), memory_(memory), symbols_(symbols) {}

  /// `plain` is the type with enums as integers and no symbolic types; lists are made of it.
  c10::IValue convert(const Argument& argument, const c10::TypePtr& type,
                      const c10::TypePtr& plain) {
    if (const auto* optional = type->castRaw<c10::OptionalType>()) {
      if (argument.none()) return {};
      return convert(argument, optional->getElementType(), plain->containedType(0));
    }
    if (argument.none())
      return type->kind() == c10::TypeKind::TensorType ? at::Tensor() : c10::IValue();
    if (argument.get<Value*>() != nullptr) return memory_.get(*next_++);
    if (const auto* name = argument.get<std::string>()) return from_name(*name, *type);
    if (const auto* flag = argument.get<bool>()) return from_scalar(*flag, *type);
    if (const auto* real = argument.get<double>()) return from_scalar(*real, *type);
    if (const auto* expr = argument.get<Expr>()) {
      const Number number = expr->evaluate(symbols_);
      return std::holds_alternative<double>(number) ? from_scalar(as_real(number), *type)
                                                    : from_scalar(as_integer(number), *type);
    }
    require(type->kind() == c10::TypeKind::ListType, "found a list, expected ", type->str());
    c10::impl::GenericList list(plain->containedType(0));
    for (const Argument& item : argument.list()) {
      list.push_back(convert(item, type->containedType(0), plain->containedType(0)));
    }
    return list;
  }

 private:
  std::vector<Held>::const_iterator next_;
  const AtenMemory& memory_;
  std::span<const Number> symbols_;
};

Number bound_value(const Binding& binding, const c10::IValue& result) {
  switch (binding.source) {
    case Binding::Source::size: return result.toTensor().size(binding.dim);
    case Binding::Source::stride: return result.toTensor().stride(binding.dim);
    case Binding::Source::offset: return result.toTensor().storage_offset();
    default:
      return result.isDouble() ? Number(result.toDouble()) : Number(result.toScalar().toLong());
  }
}

/// The result with the layout that the plan counts on, whatever ATen chose.
at::Tensor as_planned(const at::Tensor& result, const Tensor& planned) {
  require(result.defined() && result.is_cpu() && result.layout() == c10::kStrided,
          "a result is not a dense CPU tensor");
  const Layout layout{result.sizes().vec(), result.strides().vec()};
  require(result.scalar_type() == to_torch(planned.dtype) && layout.sizes == planned.sizes,
          "it returned ", result.scalar_type(), layout.sizes, " where capture saw ", planned.dtype,
          planned.sizes);
  if (layout.same_as(planned) && !result.is_neg() && !result._is_zerotensor()) return result;
  return at::empty_strided(planned.sizes, planned.strides, result.options()).copy_(result);
}

/// The type of a result that is floating-point although no operand is.
std::optional<c10::ScalarType> floats_from_nowhere(const Node& node) {
  const auto may_be_floating = [](const Value* x) {
    return x->is_opaque() || is_floating(x->dtype());
  };
  if (node.results.empty() || node.result()->is_opaque() || !is_floating(node.result()->dtype()) ||
      std::ranges::any_of(node.inputs(), may_be_floating))
    return std::nullopt;
  return to_torch(node.result()->dtype());
}

bool is_non_blocking(const Node& node) {
  const Argument* given = node.find("non_blocking");
  return given != nullptr && given->get<bool>() != nullptr && given->flag();
}

/// Such a copy to the host is only queued, and the program may read or move its result at once.
void await_copy(const ForeignCall& call, const AtenMemory& memory, const c10::IValue& result) {
  if (!result.isTensor() || !result.toTensor().is_cpu()) return;
  for (const Held& input : call.inputs) {
    const c10::IValue source = memory.get(input);
    if (!source.isTensor() || source.toTensor().is_cpu()) continue;
    const c10::Device device = source.toTensor().device();
    const auto* backend = c10::impl::getDeviceGuardImpl(device.type());
    backend->synchronizeStream(backend->getStream(device));
  }
}

class AtenOp final : public ForeignOp {
 public:
  explicit AtenOp(const Node& node)
      : handle_(find_op(op_to_run(node.op))),
        default_dtype_(floats_from_nowhere(node)),
        is_non_blocking_(is_non_blocking(node)) {
    // A file may come from a version of torch in which the op had fewer arguments.
    const auto& parameters = find_op(node.op).schema().arguments();
    bool fits = node.arguments().size() <= parameters.size();
    for (size_t i = 0; fits && i < parameters.size(); ++i) {
      fits = i < node.arguments().size() ? node.arguments()[i].first == parameters[i].name()
                                         : parameters[i].default_value().has_value();
    }
    require(fits, "its arguments do not match its schema");
  }

  void run(const ForeignCall& call, CallMemory& any_memory, std::span<std::byte*> buffers,
           std::span<Number> symbols) const override {
    auto& memory = static_cast<AtenMemory&>(any_memory);
    const Node& node = *call.node;
    const std::vector<c10::IValue> results = invoke(node, Converter(call, memory, symbols));
    require(results.size() == call.results.size(), "it returned ", results.size(),
            " results where capture saw ", call.results.size());
    for (const Binding& binding : node.bindings)
      symbols[binding.symbol] = bound_value(binding, results[binding.result]);
    for (size_t i = 0; i < results.size(); ++i) {
      if (node.results[i]->uses.empty()) continue;
      if (is_non_blocking_) await_copy(call, memory, results[i]);
      const Tensor& planned = call.results[i].tensor;
      if (call.results[i].opaque) {
        memory.hold_opaque(planned.address.buffer, results[i]);
      } else {
        buffers[planned.address.buffer] =
            memory.hold_memory(planned.address.buffer, as_planned(results[i].toTensor(), planned));
      }
    }
  }

 private:
  /// The results, with lists flattened.
  std::vector<c10::IValue> invoke(const Node& node, Converter arguments) const {
    const auto& parameters = handle_.schema().arguments();
    torch::jit::Stack stack;
    stack.reserve(parameters.size());
    for (size_t i = 0; i < parameters.size(); ++i) {
      stack.push_back(i < node.arguments().size()
                          ? arguments.convert(node.arguments()[i].second, parameters[i].real_type(),
                                              parameters[i].type())
                          : parameters[i].default_value().value_or(c10::IValue()));
    }
    if (default_dtype_ && *default_dtype_ != c10::get_default_dtype_as_scalartype())
      spell_out(*default_dtype_, stack);
    // Capture has already put autocast's conversions into the graph.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const c10::NoGradGuard no_gradients;
    try {
      handle_.callBoxed(stack);
    } catch (const c10::Error& error) {
      if (error.msg().find("allocate memory") != std::string::npos) throw OutOfMemory(error.msg());
      fail(error.what_without_backtrace());
    } catch (const std::exception& error) {
      fail(error.what());
    }
    std::vector<c10::IValue> results;
    for (c10::IValue& result : stack) {
      if (result.isList()) {
        results.insert(results.end(), result.toListRef().begin(), result.toListRef().end());
      } else {
        results.push_back(std::move(result));
      }
    }
    return results;
  }

  /// Torch's default dtype is not the one that the op was traced under.
  void spell_out(c10::ScalarType dtype, torch::jit::Stack& stack) const {
    if (const auto place = handle_.schema().argumentIndexWithName("dtype")) {
      if (stack[*place].isNone()) stack[*place] = dtype;
    } else if (handle_.hasTag(at::Tag::pointwise)) {
      for (c10::IValue& x : stack) {
        if (x.isTensor() && x.toTensor().defined() &&
            !x.toTensor().unsafeGetTensorImpl()->is_wrapped_number())
          x = x.toTensor().to(dtype);
      }
    }
  }

  c10::OperatorHandle handle_;
  std::optional<c10::ScalarType> default_dtype_;
  bool is_non_blocking_;
};

}  // namespace

std::unique_ptr<const ForeignOp> make_aten_op(const Node& node) {
  return std::make_unique<AtenOp>(node);
}

}  // namespace strop
