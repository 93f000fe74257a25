file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(strop_tests EXCLUDE_FROM_ALL ${sources})
target_include_directories(strop_tests PRIVATE .)
target_compile_definitions(strop_tests PRIVATE STROP_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data"
  STROP_TEST_EMULATED=$<BOOL:${CMAKE_CROSSCOMPILING}>)
target_link_libraries(strop_tests PRIVATE strop_passes strop_engine strop_tune GTest::gtest_main)
# The tests spend their time in the engine, so theirs is better saved while compiling.
target_compile_options(strop_tests PRIVATE -O0)
add_test(NAME strop_tests COMMAND strop_tests)

# Never built. It tells clang-tidy how to read what has no target in an ordinary build.
if(TARGET strop_aten)
  file(GLOB others ../fuzz/*.cpp ${PROJECT_SOURCE_DIR}/examples/*/*.cpp ${PROJECT_SOURCE_DIR}/bench/*/*.cpp)
  add_library(strop_linted OBJECT EXCLUDE_FROM_ALL ${others})
  target_link_libraries(strop_linted PRIVATE strop_aten)
  set_target_properties(strop_linted PROPERTIES UNITY_BUILD OFF)
endif()

if(STROP_SANITIZE MATCHES fuzzer)
  add_executable(strop_fuzz EXCLUDE_FROM_ALL ../fuzz/readers.cpp)
  target_link_libraries(strop_fuzz PRIVATE strop_engine)
  target_link_options(strop_fuzz PRIVATE -fsanitize=fuzzer)
  # The mutator is not under test.
  target_compile_options(strop_fuzz PRIVATE -fno-sanitize=fuzzer-no-link,undefined)
endif()

# The tests count allocations with their own operator new, which Clang's TSan would define again.
if(STROP_SANITIZE MATCHES thread AND CMAKE_CXX_COMPILER_ID MATCHES Clang)
  target_link_options(strop_tests PRIVATE -fno-sanitize-link-c++-runtime)
endif()
