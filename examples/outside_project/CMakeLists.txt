# A project of its own, which uses an installed zellige. docs/api.md says how to build it.
cmake_minimum_required(VERSION 3.22)
project(outside_project LANGUAGES CXX)

find_package(zellige 0.1 REQUIRED)

add_executable(outside_project main.cpp)
target_link_libraries(outside_project PRIVATE zellige::zellige)
