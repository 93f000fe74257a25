# cmake -S examples/train -B build/train \
#   -DCMAKE_PREFIX_PATH="$(python -c 'import strop; print(strop.cmake_prefix_path)')"
cmake_minimum_required(VERSION 3.22)
project(train LANGUAGES CXX)

find_package(strop REQUIRED)

foreach(program finetune shard)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE strop::torch)
endforeach()
