# Debian compiles these two for programs, so they reach `stderr` in a way that a shared library cannot. Copies in which
# it names a variable of our own link into both.
foreach(name jpeg png16)
  find_library(${name}_ARCHIVE lib${name}.a REQUIRED)
  set(copy ${CMAKE_CURRENT_BINARY_DIR}/lib${name}.a)
  execute_process(COMMAND ${CMAKE_OBJCOPY} --preserve-dates --redefine-sym stderr=sluice_codec_stderr
                          ${${name}_ARCHIVE} ${copy} COMMAND_ERROR_IS_FATAL ANY)
  target_link_libraries(${LAYER} PRIVATE ${copy})
endforeach()

foreach(name webpdemux webp z)
  sluice_static_library(${name})
  target_link_libraries(${LAYER} PRIVATE static::${name})
endforeach()
target_link_libraries(${LAYER} PRIVATE OpenSSL::Crypto)

# -O2 would leave the loops over pixels scalar.
set_source_files_properties(decode.cpp resize.cpp TARGET_DIRECTORY ${LAYER} PROPERTIES COMPILE_OPTIONS -O3)
