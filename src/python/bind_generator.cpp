// Generating from an opened file, on its parameters where they lie.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "aten/aten_memory.h"
#include "aten/internals.h"
#include "aten/torch_pool.h"
#include "engine/decoder.h"
#include "passes/lay_out_weights.h"
#include "python/bindings.h"
#include "python/packages.h"

namespace strop {
namespace {

namespace py = pybind11;
using engine::GenerationSettings;

engine::View view_of(const std::string& name, const at::Tensor& tensor) {
  const auto dtype = from_torch(tensor.scalar_type());
  if (!dtype || !is_plain_cpu_tensor(tensor)) fail("'", name, "' is not a plain CPU tensor");
  auto* data = static_cast<std::byte*>(const_cast<void*>(tensor.const_data_ptr()));
  return {{std::make_shared<c10::Storage>(tensor.storage()), data},
          *dtype,
          {tensor.sizes().vec(), tensor.strides().vec()}};
}

/// A generator, and what tells whether the weights are still those that it was made on.
class BoundGenerator {
 public:
  BoundGenerator(std::string_view rules, std::string_view step,
                 const std::optional<std::string>& encoder, const TensorsByName& constants,
                 const TensorsByName& weights)
      : origin_(origin_of(weights)) {
    const auto load = [&](std::string_view text) {
      engine::Package package = parse_package(text, constants);
      // A copy of a weight that cannot be watched would be made again for every generation.
      if (are_watched(weights)) {
        for (auto& part : package.programs) lay_out_weights(part.graph, fusions_);
      }
      return std::make_unique<const engine::PlainPackage>(
          std::move(package),
          [&](const std::string& name, DType) { return view_of(name, weights.at(name)); });
    };
    decoder_ = std::make_shared<const engine::Decoder>(engine::Rules::parse(rules), load(step),
                                                       encoder ? load(*encoder) : nullptr,
                                                       torch_pool(), nullptr);
  }

  bool holds(const TensorsByName& weights) const {
    const bool has_copies = decoder_->step->derives_weights() ||
                            (decoder_->encoder && decoder_->encoder->derives_weights());
    return origin_of(weights) == origin_ && (!has_copies || are_watched(weights));
  }

  /// Those that were made when it was loaded.
  const Fusions& fusions() const { return fusions_; }

  engine::Generator generator() const { return engine::Decoder::generator_of(decoder_); }

 private:
  static bool are_watched(const TensorsByName& weights) {
    return std::ranges::all_of(weights, [](const auto& entry) { return watch(entry.second) != 0; });
  }

  static Dims origin_of(const TensorsByName& weights) {
    Dims origin;
    for (const auto& [name, tensor] : weights) {
      require(is_plain_cpu_tensor(tensor), "'", name, "' is not a plain CPU tensor");
      origin.push_back(static_cast<int64_t>(watch(tensor)));
      origin.push_back(reinterpret_cast<intptr_t>(tensor.const_data_ptr()));
      origin.push_back(static_cast<int64_t>(tensor.scalar_type()));
      origin.insert(origin.end(), tensor.sizes().begin(), tensor.sizes().end());
      origin.insert(origin.end(), tensor.strides().begin(), tensor.strides().end());
    }
    return origin;
  }

  Dims origin_;
  Fusions fusions_;
  std::shared_ptr<const engine::Decoder> decoder_;
};

template <class Body>
auto without_gil(const Body& body) try {
  const py::gil_scoped_release release;
  return body();
} catch (const engine::Error& error) {
  if (error.kind() == engine::Error::Kind::memory) throw std::bad_alloc();
  throw py::value_error(error.what());
}

engine::Conversation start(const BoundGenerator& bound, const std::optional<at::Tensor>& source) {
  if (!source) return without_gil([&] { return bound.generator().start(); });
  const engine::Tensor own = view_of("the source", *source).take();
  return without_gil([&] { return bound.generator().start(own); });
}

Dims continue_conversation(engine::Conversation& conversation, const Dims& ids,
                           const GenerationSettings& settings, const py::object& on_token) {
  return without_gil([&] {
    return conversation
        .generate(ids, settings,
                  [&](int64_t id) {
                    const py::gil_scoped_acquire acquire;
                    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
                    return py::cast<bool>(on_token(id));
                  })
        .ids;
  });
}

}  // namespace

void bind_generator(py::module_& module) {
  py::class_<GenerationSettings>(module, "GenerationSettings")
      .def_readwrite("max_new_tokens", &GenerationSettings::max_new_tokens)
      .def_readwrite("min_new_tokens", &GenerationSettings::min_new_tokens)
      .def_readwrite("do_sample", &GenerationSettings::do_sample)
      .def_readwrite("temperature", &GenerationSettings::temperature)
      .def_readwrite("top_k", &GenerationSettings::top_k)
      .def_readwrite("top_p", &GenerationSettings::top_p)
      .def_readwrite("seed", &GenerationSettings::seed)
      .def_readwrite("repetition_penalty", &GenerationSettings::repetition_penalty)
      .def_readwrite("stop_ids", &GenerationSettings::stop_ids);
  py::class_<engine::Conversation>(module, "Conversation")
      .def("generate", &continue_conversation)
      .def("ids", &engine::Conversation::ids);
  py::class_<BoundGenerator>(module, "Generator")
      .def(py::init<std::string_view, std::string_view, const std::optional<std::string>&,
                    const TensorsByName&, const TensorsByName&>())
      .def("holds", &BoundGenerator::holds)
      .def("fusions", &BoundGenerator::fusions)
      .def("settings",
           [](const BoundGenerator& self) {
             return GenerationSettings(self.generator().settings());
           })
      .def("start", &start);
}

}  // namespace strop
