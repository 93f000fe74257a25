cmake_minimum_required(VERSION 3.22)
project(strop VERSION 0.2.0 LANGUAGES C CXX)

option(STROP_PYTHON "Build the Python extension, against the installed torch" OFF)
option(STROP_TORCH "Build strop::torch, as the extension does too" OFF)
option(STROP_TESTS "Build the engine's tests" OFF)
option(STROP_PORTABLE "Build for other machines: use none of this one's libraries or paths" OFF)
set(STROP_ARCHIVES "" CACHE PATH "A folder with the source archives of the libraries, to use in place of the system's")
option(STROP_WERROR "Treat warnings as errors" OFF)
# Most of a file's compile time goes to its headers and their templates.
option(STROP_UNITY "Compile the files of each folder as one" ON)
set(STROP_SANITIZE "" CACHE STRING "Sanitizers for the engine and its tests, as for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(STROP_CCACHE ccache)
if(STROP_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${STROP_CCACHE})
endif()

# In a wheel, everything but the command goes inside the Python package.
if(STROP_PYTHON)
  set(STROP_ROOT strop/)
endif()

include(cmake/dependencies.cmake)
set(CMAKE_UNITY_BUILD ${STROP_UNITY})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-psabi)
# Clang blames the caller of std::stable_sort for what GCC 12's library uses inside it.
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)
if(STROP_WERROR)
  add_compile_options(-Werror)
endif()
if(STROP_SANITIZE)
  add_compile_options(-fsanitize=${STROP_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${STROP_SANITIZE})
endif()

# Each folder of src is a layer, which may use the layers that it links to and no others.
function(strop_layer name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${name}/*.cpp)
  add_library(strop_${name} STATIC ${sources})
  target_include_directories(strop_${name} PUBLIC src include)
  target_link_libraries(strop_${name} PUBLIC ${ARGN})
endfunction()

strop_layer(base Threads::Threads)
strop_layer(kernels strop_base hwy::hwy)
strop_layer(graph strop_base nlohmann_json::nlohmann_json)
strop_layer(features strop_kernels nlohmann_json::nlohmann_json)
strop_layer(ops strop_graph strop_features)
strop_layer(runtime strop_ops)
strop_layer(passes strop_runtime)
strop_layer(store strop_base nlohmann_json::nlohmann_json strop_deflate)
strop_layer(tune strop_base)
strop_layer(engine strop_passes strop_store)

# So a new op needs no line in any list.
file(GLOB op_files CONFIGURE_DEPENDS src/ops/native/*.cpp)
foreach(file ${op_files})
  cmake_path(GET file STEM name)
  string(APPEND op_declarations "Definitions ${name}();\n")
  string(APPEND op_functions "&${name}, ")
endforeach()
configure_file(cmake/op_files.h.in generated/op_files.h @ONLY)
target_include_directories(strop_ops PRIVATE ${CMAKE_BINARY_DIR}/generated)

# It runs once for each capture, beside seconds of tracing.
target_compile_options(strop_passes PRIVATE -O1)
# The engine's library links this one pass, and would otherwise get them all.
set_source_files_properties(src/passes/lay_out_weights.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Highway has each kernel's file include itself.
set_target_properties(strop_kernels PROPERTIES UNITY_BUILD OFF)
# Vectors must have a fixed size, which rules out SVE and RVV. Other targets would add build time and
# no speed, and dot-inl.h would not know them. The bit after NEON's is NEON without AES.
set(STROP_TARGETS "HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_NEON<<1|HWY_EMU128|HWY_SCALAR")
target_compile_definitions(strop_kernels PUBLIC "HWY_DISABLED_TARGETS=(~(${STROP_TARGETS}))")
# Products are contracted only where a kernel asks, so that chains round as eager's do.
target_compile_options(strop_kernels PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing)

if(STROP_TORCH OR STROP_PYTHON)
  include(cmake/torch.cmake)
  strop_layer(aten strop_passes strop_engine strop_libtorch)
  strop_layer(distributed strop_aten)
  target_include_directories(strop_distributed SYSTEM PRIVATE ${CMAKE_BINARY_DIR}/gloo)
  # It only schedules: the loops are torch's.
  target_compile_options(strop_distributed PRIVATE -O1)
  target_compile_definitions(strop_distributed PRIVATE USE_C10D_GLOO)
endif()

if(STROP_PYTHON)
  file(GLOB sources CONFIGURE_DEPENDS src/python/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${sources})
  target_link_libraries(_C PRIVATE strop_distributed strop_tune ${STROP_TORCH_DIR}/lib/libtorch_python.so)
  target_compile_options(_C PRIVATE -O1)
  # Importing torch first loads its libraries, wherever they are.
  set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
  file(CONFIGURE OUTPUT _built_for.py CONTENT "TORCH = \"${STROP_TORCH_VERSION}\"\n")
  install(TARGETS _C DESTINATION strop)
  install(FILES ${CMAKE_BINARY_DIR}/_built_for.py DESTINATION strop)
endif()

if(NOT STROP_SANITIZE)
  include(cmake/products.cmake)
endif()

if(STROP_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
