# Builds against an installed Sluice: cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(SluiceExample LANGUAGES C)

find_package(Sluice 0.2 REQUIRED)
add_executable(chat chat.c)
target_link_libraries(chat PRIVATE Sluice::sluice)
