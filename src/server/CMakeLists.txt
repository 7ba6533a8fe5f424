find_package(Boost 1.74 REQUIRED CONFIG)
target_link_libraries(${LAYER} PRIVATE Boost::headers OpenSSL::SSL)

# The page becomes a string literal.
file(READ page.html page)
file(CONFIGURE OUTPUT page.inc @ONLY CONTENT "R\"html(@page@)html\"")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page.html)
set_source_files_properties(page.cpp TARGET_DIRECTORY ${LAYER} PROPERTIES INCLUDE_DIRECTORIES ${CMAKE_CURRENT_BINARY_DIR})
