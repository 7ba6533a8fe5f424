# The tests here are in Python, beside diffusers. This program lets them run each stage of a pipeline.
add_executable(diffusion_driver driver.cpp)
target_link_libraries(diffusion_driver PRIVATE sluice_diffusion sluice_backends_reference sluice_backends_cpu
                                               sluice_backends_cuda)
