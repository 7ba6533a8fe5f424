sluice_test(ops backends_reference backends_cpu backends_cuda)

# These fill and compare millions of numbers.
set_source_files_properties(builder.cpp scenario.cpp PROPERTIES COMPILE_OPTIONS -O1)
