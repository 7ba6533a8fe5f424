find_package(GTest REQUIRED)

# Tests spend their time in the library, and compile several times faster unoptimised.
set(CMAKE_CXX_FLAGS_RELEASE "-O0")

# sluice_test(NAME LAYER...) builds every .cpp of the calling folder into the GoogleTest program NAME_test.
function(sluice_test name)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_test ${sources})
  list(TRANSFORM ARGN PREPEND sluice_)
  target_link_libraries(${name}_test PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  add_test(NAME ${name} COMMAND ${name}_test WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

file(GLOB_RECURSE suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  get_filename_component(folder ${suite} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
