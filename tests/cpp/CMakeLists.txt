file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(strop_tests ${sources})
target_include_directories(strop_tests PRIVATE .)
target_link_libraries(strop_tests PRIVATE strop_passes GTest::gtest_main)
# The tests spend their time in the engine, so theirs is better saved while compiling.
target_compile_options(strop_tests PRIVATE -O0)
add_test(NAME strop_tests COMMAND strop_tests)
