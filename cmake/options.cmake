# Reads the ANYBIT_ options, which pyproject.toml fills from the variables of the same names.
include_guard(GLOBAL)

get_cmake_property(defined CACHE_VARIABLES)
list(FILTER defined INCLUDE REGEX "^ANYBIT_")
list(REMOVE_ITEM defined ANYBIT_CPU_ISAS ANYBIT_BUILD_CHECK)
if(defined)
  list(GET defined 0 unknown)
  unset(${unknown} CACHE)  # or it would outlive its correction
  message(FATAL_ERROR
    "Unknown option ${unknown}. The options are ANYBIT_CPU_ISAS and ANYBIT_BUILD_CHECK.")
endif()

# A list of words, whatever their case and separators. Empty means auto.
function(anybit_words output text)
  string(TOLOWER "${text}" text)
  string(REPLACE "-" "_" text "${text}")
  string(REGEX MATCHALL "[^ \t\r\n,;]+" words "${text}")
  if("${words}" STREQUAL "")
    set(words auto)
  endif()
  list(REMOVE_DUPLICATES words)
  set(${output} "${words}" PARENT_SCOPE)
endfunction()

anybit_words(anybit_requested_sets "${ANYBIT_CPU_ISAS}")
anybit_words(anybit_build_check "${ANYBIT_BUILD_CHECK}")
if(NOT anybit_build_check MATCHES "^(auto|load|read)$")
  message(FATAL_ERROR "ANYBIT_BUILD_CHECK is '${ANYBIT_BUILD_CHECK}'. Use auto, load or read.")
endif()
