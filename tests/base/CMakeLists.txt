sluice_test(base base)
