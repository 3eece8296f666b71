#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include "core/basics.hpp"
#include "runtime/rank/patience.hpp"

namespace stillframe {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_pickles(py::module_& module);
void bind_tensors(py::module_& module);
void bind_session(py::module_& module);
void bind_reading(py::module_& module);

/// Waits that Ctrl-C can end.
Patience interruptible(double timeout_seconds);

/// The memory of a contiguous buffer, for as long as the object lives.
Bytes bytes_of(py::handle buffer);

/// A pickle that was read from a file. Python sees it as a buffer, which saves a copy.
struct ReadPickle {
  std::string bytes;
};

/// Text that may hold bytes from a file.
py::str lenient_text(std::string_view text);

/// Rethrows Python's CheckpointError as an Error, and anything else as it is.
[[noreturn]] void rethrow_from_python(py::error_already_set& error);

/// Calls into Python from code that has released the GIL.
template <class Call>
auto with_gil(const Call& call) {
  const py::gil_scoped_acquire gil;
  try {
    return call();
  } catch (py::error_already_set& error) {
    rethrow_from_python(error);
  }
}

/// Owns an object that has threads. They are joined without the GIL, and never in a forked child,
/// where they do not exist. One that is stuck on a device or a disk is left behind.
template <class T>
std::shared_ptr<T> threaded(std::unique_ptr<T> object) {
  return {object.release(), [owner = ::getpid()](T* doomed) {
            if (::getpid() != owner) return;
            std::optional<py::gil_scoped_release> released;
            if (PyGILState_Check() != 0) released.emplace();
            std::packaged_task<void(T*)> destroy{std::default_delete<T>()};
            const auto destroyed = destroy.get_future();
            std::thread(std::move(destroy), doomed).detach();
            destroyed.wait_for(std::chrono::seconds(10));
          }};
}

}  // namespace stillframe
