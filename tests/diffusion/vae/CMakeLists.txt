# The tests here are in Python, beside diffusers. This program lets them run an autoencoder by itself.
add_executable(vae_driver driver.cpp)
target_link_libraries(vae_driver PRIVATE sluice_diffusion sluice_backends_reference sluice_backends_cpu
                                         sluice_backends_cuda)
