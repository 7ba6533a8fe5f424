sluice_test(checkpoint checkpoint)
