target_link_libraries(${LAYER} PRIVATE OpenSSL::Crypto static::pcre2-8)

# -O2 would leave the loops that convert whole models scalar.
set_source_files_properties(at_load.cpp integer_rows.cpp rearranged.cpp TARGET_DIRECTORY ${LAYER} PROPERTIES
                            COMPILE_OPTIONS "-O3;-fno-trapping-math")
