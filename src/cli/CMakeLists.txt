foreach(name yaml-cpp edit tinfo bsd md)
  sluice_static_library(${name})
  target_link_libraries(${LAYER} PRIVATE static::${name})
endforeach()

add_executable(sluice main.cpp)
target_link_libraries(sluice PRIVATE ${LAYER})
install(TARGETS sluice RUNTIME DESTINATION bin)
