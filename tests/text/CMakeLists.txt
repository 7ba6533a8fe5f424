# The tests here are in Python, beside the libraries that they compare with, and reach the layer through this program.
add_executable(text_driver driver.cpp)
target_link_libraries(text_driver PRIVATE sluice_text)
