foreach(name yaml-cpp edit tinfo bsd md)
  sluice_static_library(${name})
  target_link_libraries(${LAYER} PRIVATE static::${name})
endforeach()

# The parsers run once and are the slowest files to optimise.
set_source_files_properties(arguments.cpp config_file.cpp dotted_flags.cpp TARGET_DIRECTORY ${LAYER} PROPERTIES COMPILE_OPTIONS -O0)

add_executable(sluice main.cpp)
target_link_libraries(sluice PRIVATE ${LAYER})
install(TARGETS sluice RUNTIME DESTINATION bin)
