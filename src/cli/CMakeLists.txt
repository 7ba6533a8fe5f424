# The parser runs once and is the slowest file to optimise.
set_source_files_properties(arguments.cpp TARGET_DIRECTORY ${LAYER} PROPERTIES COMPILE_OPTIONS -O0)

add_executable(sluice main.cpp)
target_link_libraries(sluice PRIVATE ${LAYER})
install(TARGETS sluice RUNTIME DESTINATION bin)
