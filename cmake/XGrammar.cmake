# XGrammar, from its source archive on PyPI. pip is only the downloader: it checks the hash and follows the user's
# mirror. For an offline build, put the archive into SLUICE_DOWNLOADS.
set(SLUICE_DOWNLOADS ${PROJECT_SOURCE_DIR}/build/downloads CACHE PATH "Where downloaded sources are kept")

# Leaves the file's time alone once it is patched.
function(sluice_patch file old new)
  file(READ ${file} source)
  string(REPLACE "${old}" "${new}" patched "${source}")
  if(NOT patched STREQUAL source)
    file(WRITE ${file} "${patched}")
  endif()
endfunction()

function(sluice_add_xgrammar name)
  set(archive ${SLUICE_DOWNLOADS}/${name}.tar.gz)
  set(root ${CMAKE_BINARY_DIR}/${name})
  if(NOT EXISTS ${archive})
    message(STATUS "Downloading ${name}")
    execute_process(
      COMMAND python3 -m pip download --quiet --no-deps --no-binary=xgrammar --require-hashes
              --dest ${SLUICE_DOWNLOADS} -r ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/xgrammar-requirements.txt
      COMMAND_ERROR_IS_FATAL ANY)
  endif()
  if(NOT EXISTS ${root})
    file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${CMAKE_BINARY_DIR}
         PATTERNS ${name}/cpp ${name}/include ${name}/3rdparty/dlpack/include ${name}/3rdparty/picojson)
  endif()

  # EarleyParser::AdvanceCharacterClass cuts a range's ends to a byte, so that masks take U+205F for '_'.
  sluice_patch(${root}/cpp/earley_parser.cc "static_cast<uint8_t>(sub_sequence[" "(sub_sequence[")

  # Automata for `?` and `{n,}` join states that have loops of their own, so that (ab+)? takes "b".
  sluice_patch(${root}/cpp/fsm.cc "fsm.AddEpsilonEdge(start_, ends_.front());" [[
    auto ends = ends_;
    ends.push_back(fsm.AddState());
    fsm.AddEpsilonEdge(ends.back(), start_);
    return FSMWithStartEnd(fsm, ends.back(), ends);
  ]])
  sluice_patch(${root}/cpp/fsm_builder.cc "// Handling {n,}\n" [[
    if (!has_upper_bound) {
      std::vector<FSMWithStartEnd> copies(state.lower_bound, child);
      copies.push_back(child.Star());
      return ResultOk(FSMWithStartEnd::Concat(copies));
    }
  ]])

  # JSONSchemaConverter::GenerateString lets some patterns write a bare quote. The hook is in grammar.cpp.
  sluice_patch(${root}/cpp/json_schema_converter.cc "// Check for pattern\n" [[
    std::optional<std::pair<std::string, bool>> QuotedRegex(const std::string&);
    if (auto quoted = spec.pattern ? QuotedRegex(*spec.pattern) : std::nullopt) {
      return RegexExpression(quoted->first, /*json_string=*/false, /*force_cfg_expansion=*/quoted->second);
    }
  ]])

  # Its own CMake file would add the Python bindings and link-time optimisation.
  file(GLOB_RECURSE sources ${root}/cpp/*.cc)
  list(FILTER sources EXCLUDE REGEX /tvm_ffi/)
  add_library(xgrammar STATIC ${sources})
  set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 COMPILE_OPTIONS -w EXPORT_COMPILE_COMMANDS OFF)
  if(SLUICE_SANITIZERS)
    target_compile_options(xgrammar PRIVATE -fsanitize=${SLUICE_SANITIZERS} -fno-sanitize=undefined -g1)
  endif()
  target_include_directories(xgrammar SYSTEM PUBLIC ${root}/include ${root}/3rdparty/dlpack/include
                             PRIVATE ${root}/3rdparty/picojson)
  target_compile_definitions(xgrammar PRIVATE NDEBUG XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)
  target_link_libraries(xgrammar PRIVATE Threads::Threads)
endfunction()

sluice_add_xgrammar(xgrammar-0.2.9)
