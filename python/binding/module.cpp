#include "binding.hpp"
#include "config/config.hpp"
#include "core/box.hpp"
#include "runtime/rank/torch/cuda_support.hpp"

namespace stillframe {
namespace {

py::object error_type(const char* name) { return py::module_::import("stillframe._errors").attr(name); }

void translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Damage& damage) {
    py::set_error(error_type("DamageError"), lenient_text(damage.what()));
  } catch (const Error& error) {
    py::set_error(error_type("CheckpointError"), lenient_text(error.what()));
  }
}

void bind_config(py::module_& module) {
  py::class_<Config>(module, "Config")
      .def(py::init())
      .def_static("from_file", &load_config)
      .def_static("from_text", [](const std::string& text) { return parse_config(text, "config", false); })
      .def_readonly("timeout_seconds", &Config::timeout_seconds)
      .def_readonly("signals", &Config::save_on_signals)
      .def("__str__", &render_config);
}

}  // namespace

Patience interruptible(double timeout_seconds) {
  return {to_duration(timeout_seconds), [] {
            const py::gil_scoped_acquire gil;
            if (PyErr_CheckSignals() != 0) throw py::error_already_set();
          }};
}

py::str lenient_text(std::string_view text) {
  return py::reinterpret_steal<py::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

void rethrow_from_python(py::error_already_set& error) {
  if (!error.matches(error_type("CheckpointError"))) throw error;
  const auto message = py::str(error.value()).attr("encode")("utf-8", "backslashreplace").cast<std::string>();
  if (error.matches(error_type("DamageError"))) throw Damage(message);
  throw Error(message);
}

}  // namespace stillframe

PYBIND11_MODULE(_native, module) {
  using namespace stillframe;
  py::register_local_exception_translator(translate);
  bind_config(module);
  bind_pickles(module);
  bind_tensors(module);
  bind_session(module);
  bind_reading(module);
  module.def("boxes_of_range", [](const Dims& shape, int64_t begin, int64_t end) {
    std::vector<std::pair<Dims, Dims>> boxes;
    for (const Box& box : boxes_of_range(shape, begin, end)) boxes.emplace_back(box.offset, box.size);
    return boxes;
  });
  module.def("simulate_memory_pressure", &cuda::simulate_memory_pressure, WithoutGil());
}
