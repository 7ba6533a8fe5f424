sluice_test(models models)
