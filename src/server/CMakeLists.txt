find_package(Boost 1.74 REQUIRED CONFIG)
target_link_libraries(${LAYER} PRIVATE Boost::headers OpenSSL::SSL)
