# Installs the licence of everything that is compiled into the program and the library, from where its code came.

# Other systems keep licences elsewhere, which should not stop an installation there.
function(sluice_install_licence folder name)
  file(GLOB found ${ARGN})
  if(found)
    list(GET found -1 file)
    file(REAL_PATH ${file} file)
    install(FILES ${file} DESTINATION ${folder} RENAME ${name}.txt)
  else()
    install(CODE "message(WARNING \"No licence of ${name} was found. Add it to ${folder} before you pass this on.\")")
  endif()
endfunction()

function(sluice_install_licences folder)
  set(debian /usr/share/doc)
  sluice_install_licence(${folder} boost ${debian}/libboost[0-9]*-dev/copyright)
  sluice_install_licence(${folder} gcc-runtime ${debian}/libstdc++6/copyright)
  sluice_install_licence(${folder} nlohmann-json ${debian}/nlohmann-json3-dev/copyright)
  sluice_install_licence(${folder} jpeg-turbo ${debian}/libjpeg*-turbo*-dev/copyright)
  sluice_install_licence(${folder} zlib ${debian}/zlib1g-dev/copyright)
  foreach(name bsd cli11 edit fmt md ncurses pcre2 png spdlog utf8proc webp yaml-cpp)
    sluice_install_licence(${folder} ${name} ${debian}/lib${name}-dev/copyright)
  endforeach()

  if(SLUICE_CUDA)
    set(toolkit ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT})
    sluice_install_licence(${folder} cuda-runtime ${toolkit}/EULA.txt ${debian}/cuda-cudart-[0-9]*/copyright
                           ${toolkit}/*/nvidia_cuda_runtime-*/licenses/License.txt
                           ${toolkit}/../../nvidia_cuda_runtime-*/licenses/License.txt)
  endif()

  file(GLOB archives ${SLUICE_DOWNLOADS}/xgrammar-*.tar.gz)
  list(GET archives -1 archive)
  set(unpacked ${CMAKE_BINARY_DIR}/licences)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${unpacked} PATTERNS */LICENSE */NOTICE */picojson/picojson.h)
  sluice_install_licence(${folder} xgrammar ${unpacked}/*/LICENSE)
  sluice_install_licence(${folder} xgrammar-notice ${unpacked}/*/NOTICE)
  sluice_install_licence(${folder} dlpack ${unpacked}/*/3rdparty/dlpack/LICENSE)
  sluice_install_licence(${folder} picojson ${unpacked}/*/3rdparty/picojson/picojson.h) # its first comment
endfunction()
