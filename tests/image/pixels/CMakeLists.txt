# test_pixels.py decodes and resizes through this program.
add_executable(image_driver driver.cpp)
target_link_libraries(image_driver PRIVATE sluice_image)
