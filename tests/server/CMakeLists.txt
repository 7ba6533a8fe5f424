sluice_test(server server backends_reference)
