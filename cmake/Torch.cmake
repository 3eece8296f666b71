# torch's own CMake package demands the CUDA toolkit. Its headers and libraries do not.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE torch_missing)
if(torch_missing)
  message(FATAL_ERROR "Install torch first, and pass --no-build-isolation to pip.")
endif()

# The package compares this with the torch that it is imported under.
file(STRINGS "${torch_root}/version.py" torch_version REGEX "^__version__ = ")
string(REGEX MATCH "[0-9][^+'\"]*" torch_version "${torch_version}")
file(WRITE "${PROJECT_BINARY_DIR}/_built_for.py" "TORCH = \"${torch_version}\"\n")
install(FILES "${PROJECT_BINARY_DIR}/_built_for.py" DESTINATION stillframe COMPONENT python)

add_library(ext::torch INTERFACE IMPORTED)
# This also brings the pybind11 that torch was built with, which its Python types require.
target_include_directories(ext::torch INTERFACE "${torch_root}/include")
target_link_libraries(ext::torch INTERFACE "${torch_root}/lib/libtorch_cpu.so" "${torch_root}/lib/libc10.so" ${CMAKE_DL_LIBS})
set(torch_python_library "${torch_root}/lib/libtorch_python.so")
