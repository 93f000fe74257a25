# The libraries, the command and the CMake package.
include(CMakePackageConfigHelpers)

if(STROP_TORCH_DIR AND NOT STROP_PORTABLE)
  set(torch_here ${STROP_TORCH_DIR})
endif()

# Each product holds its own copy of the layers, and shows only what include/strop declares.
function(strop_library name layer)
  add_library(${name} SHARED $<TARGET_OBJECTS:strop_engine> ${ARGN})
  target_link_libraries(${name} PRIVATE ${layer})
  target_include_directories(${name} INTERFACE $<INSTALL_INTERFACE:${STROP_ROOT}include>)
  target_compile_features(${name} INTERFACE cxx_std_20)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME strop_${name})
  install(TARGETS ${name} EXPORT strop LIBRARY DESTINATION ${STROP_ROOT}lib)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS src/cli/*.cpp)
add_executable(strop ${sources})
target_link_libraries(strop PRIVATE strop_engine CLI11::CLI11 ${CMAKE_DL_LIBS})
target_compile_definitions(strop PRIVATE STROP_VERSION="${PROJECT_VERSION}")
# Nothing in the command itself is hot, and its two libraries are slow to optimise.
target_compile_options(strop PRIVATE -O1)

if(STROP_PYTHON)
  set(site "lib/python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR}")
  set_target_properties(strop PROPERTIES INSTALL_RPATH
    "$ORIGIN/../${site}/site-packages/strop/lib;$ORIGIN/../${site}/dist-packages/strop/lib")
  install(TARGETS strop RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  set_target_properties(strop PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS strop RUNTIME DESTINATION bin)
endif()

strop_library(engine strop_engine)
install(FILES include/strop/engine.h DESTINATION ${STROP_ROOT}include/strop)
if(TARGET strop_aten)
  file(GLOB sources CONFIGURE_DEPENDS src/libtorch_api/*.cpp)
  strop_library(torch strop_distributed ${sources})
  # It only passes calls on, and libtorch's templates are slow to optimise.
  target_compile_options(torch PRIVATE -O0)
  # In a unity build, GCC takes each source for a header.
  target_compile_options(torch PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  set_target_properties(torch PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")
  if(torch_here)
    set_property(TARGET torch APPEND PROPERTY INSTALL_RPATH ${torch_here}/lib)
  endif()
  install(FILES include/strop/torch.h include/strop/module.h include/strop/job.h
    include/strop/state.h DESTINATION ${STROP_ROOT}include/strop)
endif()

install(EXPORT strop NAMESPACE strop:: FILE strop-targets.cmake DESTINATION ${STROP_ROOT}lib/cmake/strop)
configure_file(cmake/strop-config.cmake.in strop-config.cmake @ONLY)
write_basic_package_version_file(strop-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_BINARY_DIR}/strop-config.cmake ${CMAKE_BINARY_DIR}/strop-config-version.cmake
  DESTINATION ${STROP_ROOT}lib/cmake/strop)

# `cpack` makes an archive of what is installed.
if(NOT STROP_PYTHON)
  install(FILES LICENSE DESTINATION share/licenses/strop)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_PACKAGE_FILE_NAME strop-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
