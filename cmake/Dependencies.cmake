# Everything comes from the distribution's packages. Archives are linked statically so that the program is portable.
find_package(Threads REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

function(sluice_static_library name)
  find_library(${name}_ARCHIVE lib${name}.a REQUIRED)
  add_library(static::${name} STATIC IMPORTED GLOBAL)
  set_target_properties(static::${name} PROPERTIES IMPORTED_LOCATION ${${name}_ARCHIVE})
endfunction()

sluice_static_library(pcre2-8)
sluice_static_library(utf8proc)
