sluice_test(cpu backends_cpu test_programs)
