add_library(sluice_test_programs STATIC harness/builder.cpp harness/layers.cpp harness/scenario.cpp harness/script.cpp
            harness/stories.cpp)
target_include_directories(sluice_test_programs PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(sluice_test_programs PUBLIC sluice_backends_reference)
target_compile_options(sluice_test_programs PRIVATE -O1) # it fills and compares millions of numbers

sluice_test(ops test_programs backends_cpu backends_cuda)
