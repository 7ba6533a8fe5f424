# -O2 would leave the loops that convert whole models scalar.
set_source_files_properties(rows.cpp excerpt.cpp TARGET_DIRECTORY ${LAYER} PROPERTIES COMPILE_OPTIONS -O3)
