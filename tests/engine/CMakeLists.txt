sluice_test(engine engine backends_reference)
