if(SLUICE_CUDA)
  add_executable(gemm_sweep EXCLUDE_FROM_ALL gemm_sweep.cpp)
  target_link_libraries(gemm_sweep PRIVATE sluice_backends_cuda)
endif()

add_executable(cpu_sweep cpu_sweep.cpp)
target_link_libraries(cpu_sweep PRIVATE sluice_backends_cpu)
