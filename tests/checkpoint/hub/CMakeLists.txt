# test_hub.py plays the hub, and calls locate_model through this program.
add_executable(hub_driver driver.cpp)
target_link_libraries(hub_driver PRIVATE sluice_checkpoint)
