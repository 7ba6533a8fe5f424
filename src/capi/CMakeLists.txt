target_include_directories(${LAYER} PRIVATE ${PROJECT_SOURCE_DIR}/include)

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(libsluice SHARED $<TARGET_OBJECTS:${LAYER}>)
target_link_libraries(libsluice PRIVATE sluice_cli)
# nodelete, since an abandoned grammar may go on compiling after dlclose.
target_link_options(libsluice PRIVATE LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(libsluice PROPERTIES
  OUTPUT_NAME sluice EXPORT_NAME sluice VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}
  LINKER_LANGUAGE CXX LINK_DEPENDS ${exports} LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)
