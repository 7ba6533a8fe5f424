# `cmake --install` and CPack. Every installed file finds the others by relative paths, so the tree can be moved.
include(CMakePackageConfigHelpers)

install(TARGETS libsluice EXPORT Sluice LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(FILES include/sluice.h DESTINATION include)

install(EXPORT Sluice FILE SluiceConfig.cmake NAMESPACE Sluice:: DESTINATION lib/cmake/Sluice)
write_basic_package_version_file(SluiceConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${CMAKE_BINARY_DIR}/SluiceConfigVersion.cmake DESTINATION lib/cmake/Sluice)

set(summary "An LLM inference server and library for NVIDIA GPUs and CPUs")
file(CONFIGURE OUTPUT sluice.pc @ONLY CONTENT [[
prefix=${pcfiledir}/../..

Name: sluice
Description: @summary@
Version: @PROJECT_VERSION@
Cflags: -I${prefix}/include
Libs: -L${prefix}/lib -lsluice
]])
install(FILES ${CMAKE_BINARY_DIR}/sluice.pc DESTINATION lib/pkgconfig)

set(documents share/doc/sluice)
install(FILES README.md LICENSE DESTINATION ${documents})
install(DIRECTORY docs examples DESTINATION ${documents} PATTERN __pycache__ EXCLUDE)
include(cmake/Licences.cmake)
sluice_install_licences(${documents}/third-party)

set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PACKAGE_NAME sluice)
set(CPACK_PACKAGE_FILE_NAME sluice-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY ${summary})
set(CPACK_PACKAGE_CONTACT "The Sluice developers")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "It takes the checkpoints, flags and APIs of vllm serve.")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libcurl4, ca-certificates") # loaded at the first download
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "openmpi-bin, libnccl2, libzmq5, ffmpeg") # for ranks, KV events and video
include(CPack)
