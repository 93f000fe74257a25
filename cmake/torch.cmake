# The torch that Python has installed. find_package(Torch) would demand a CUDA toolkit.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.metadata as m, importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0], m.version('torch'), sep=';', end='')"
  OUTPUT_VARIABLE torch_facts
  RESULT_VARIABLE torch_missing)
if(torch_missing)
  message(FATAL_ERROR "Strop builds against the installed torch, and ${Python_EXECUTABLE} has none.")
endif()
list(GET torch_facts 0 STROP_TORCH_DIR)
list(GET torch_facts 1 STROP_TORCH_VERSION)
string(REGEX MATCH "^[0-9]+\\.[0-9]+" STROP_TORCH_VERSION ${STROP_TORCH_VERSION})
if(STROP_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Strop needs torch 2.11 or newer, and ${Python_EXECUTABLE} has ${STROP_TORCH_VERSION}.")
endif()

# Its headers include the pybind11 that it was built with. No OpenMP is linked: Strop uses the one
# that libtorch_cpu brings, whatever the compiler's own is.
add_library(strop_libtorch INTERFACE)
target_include_directories(strop_libtorch SYSTEM INTERFACE
  ${STROP_TORCH_DIR}/include ${STROP_TORCH_DIR}/include/torch/csrc/api/include)
target_link_libraries(strop_libtorch INTERFACE
  ${STROP_TORCH_DIR}/lib/libc10.so ${STROP_TORCH_DIR}/lib/libtorch_cpu.so)

# Torch ships ProcessGroupGloo.hpp without the headers of gloo that it includes.
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT ${CMAKE_BINARY_DIR}/gloo/gloo/${header}.h CONTENT "#include <names.h>\n")
endforeach()
configure_file(cmake/gloo_names.h ${CMAKE_BINARY_DIR}/gloo/names.h COPYONLY)
