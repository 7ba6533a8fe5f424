# The tests here are in Python, beside transformers. This program lets them run a model without a server.
add_executable(families_driver driver.cpp)
target_link_libraries(families_driver PRIVATE sluice_models sluice_backends_reference sluice_backends_cpu
                                              sluice_backends_cuda)
