# The asan and tsan presets. Sanitized code is slow to optimise, so only the arithmetic and the engine are.
add_compile_options(-fsanitize=${SLUICE_SANITIZERS} -fno-sanitize-recover=all -fno-sanitize=vptr -g1)
add_compile_options(-w) # sanitizers mislead GCC's warnings
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-fsanitize=${SLUICE_SANITIZERS})

file(GLOB_RECURSE busy src/backends/cpu/*.cpp src/backends/reference/*.cpp src/engine/*.cpp src/tensor/*.cpp)
set_source_files_properties(${busy} PROPERTIES COMPILE_OPTIONS -O1)

# The oracle's loops are most of the op suite's time, and UBSan makes them ten times slower.
set_source_files_properties(src/backends/reference/ops.cpp PROPERTIES
                            COMPILE_OPTIONS "-O2;-fno-sanitize=undefined;-U_GLIBCXX_ASSERTIONS")

# With every check, each file of unrolled kernels takes minutes to compile. They keep ASan's checks of the heap.
file(GLOB kernels src/backends/cpu/simd/*.cpp)
set_property(SOURCE ${kernels} APPEND PROPERTY COMPILE_OPTIONS
             -fno-sanitize=undefined,thread -fno-sanitize-address-use-after-scope --param=asan-stack=0)
