# The tests here are in Python, beside the packages that define the formats, and read checkpoints through this program.
add_executable(weights_driver driver.cpp)
target_link_libraries(weights_driver PRIVATE sluice_checkpoint)
