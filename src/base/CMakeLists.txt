target_link_libraries(${LAYER} PUBLIC nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(format.cpp log.cpp TARGET_DIRECTORY ${LAYER} PROPERTIES COMPILE_DEFINITIONS FMT_HEADER_ONLY)
target_compile_definitions(${LAYER} PUBLIC SLUICE_VERSION="${PROJECT_VERSION}")
