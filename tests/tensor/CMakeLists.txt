sluice_test(tensor tensor)
