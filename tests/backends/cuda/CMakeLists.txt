sluice_test(cuda_plan models backends_cuda)
