# cmake -S examples/serve -B build/serve \
#   -DCMAKE_PREFIX_PATH="$(python -c 'import strop; print(strop.cmake_prefix_path)')"
cmake_minimum_required(VERSION 3.22)
project(serve LANGUAGES CXX)

find_package(strop REQUIRED)
find_package(Threads REQUIRED)

add_executable(serve serve.cpp)
target_link_libraries(serve PRIVATE strop::engine Threads::Threads)

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE strop::engine)

if(TARGET strop::torch)
  add_executable(hash_ids hash_ids.cpp)
  target_link_libraries(hash_ids PRIVATE strop::torch)
endif()
