sluice_test(runtime runtime)
