sluice_test(image image)
