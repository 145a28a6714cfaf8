cmake_minimum_required(VERSION 3.18...3.31)
project(slotgraph LANGUAGES NONE)

# Without a toolchain the install goes on, and slotgraph runs on its Python and XLA references.
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: installing slotgraph without its native core")
  return()
endif()
enable_language(CXX)
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(WARNING "No Python headers: installing slotgraph without its native core")
  return()
endif()

enable_language(C)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
foreach(package jaxlib yyjson)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(*u.find_spec('${package}').submodule_search_locations)"
    OUTPUT_VARIABLE ${package}_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endforeach()

set(SRC "${CMAKE_SOURCE_DIR}/executor/native/src")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include_directories("${SRC}" "${CMAKE_BINARY_DIR}")
include_directories(SYSTEM "${yyjson_DIR}")
add_compile_definitions(YYJSON_DISABLE_WRITER=1 YYJSON_DISABLE_UTILS=1 yyjson_api=)
# No fused multiply-add outside the dense ops, so that a float and a vector of any width are updated alike.
add_compile_options(-Wall -fno-math-errno -fno-trapping-math -ffp-contract=off -ffunction-sections)
set(FUSED layer attention lane recurrent)
list(TRANSFORM FUSED REPLACE "(.+)" "${SRC}/kernels/\\1_kernels.cc")
set_source_files_properties(${FUSED} "${SRC}/scoring/program/products.cc" PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

add_custom_command(
  OUTPUT unicode_tables.inc
  COMMAND "${Python_EXECUTABLE}" -I "${SRC}/text/unicode_tables.py" unicode_tables.inc
  DEPENDS "${SRC}/text/unicode_tables.py")

# The scorer is compiled once, for both the Python module and the C library.
file(GLOB_RECURSE SCORER CONFIGURE_DEPENDS "${SRC}/text/*.cc" "${SRC}/features/*.cc" "${SRC}/scoring/*.cc")
add_library(scorer OBJECT ${SCORER} "${SRC}/library/interface.cc" "${yyjson_DIR}/yyjson.c" unicode_tables.inc)

file(GLOB SOURCES CONFIGURE_DEPENDS "${SRC}/bindings/*.cc" "${SRC}/kernels/*.cc")
nanobind_add_module(_core NOMINSIZE ${SOURCES} $<TARGET_OBJECTS:scorer>)
target_include_directories(_core SYSTEM PRIVATE "${jaxlib_DIR}/include")

add_library(shared SHARED $<TARGET_OBJECTS:scorer>)
add_library(static STATIC $<TARGET_OBJECTS:scorer>)
set_target_properties(shared static PROPERTIES OUTPUT_NAME slotgraph)
add_executable(slotgraph-score "${SRC}/library/score_main.cc")
target_link_libraries(shared Threads::Threads)
target_link_libraries(slotgraph-score static Threads::Threads)

# `slotgraph export --to native` copies these folders.
set(NATIVE slotgraph/executor/native)
install(TARGETS _core LIBRARY DESTINATION ${NATIVE})
install(TARGETS shared static DESTINATION ${NATIVE}/library/lib)
install(TARGETS slotgraph-score DESTINATION ${NATIVE}/library/bin)
install(FILES "${SRC}/library/slotgraph.h" DESTINATION ${NATIVE}/library/include)
file(READ "${yyjson_DIR}/yyjson.h" NOTICE LIMIT 2000)
string(REGEX MATCH "Copyright.*SOFTWARE\\." NOTICE "${NOTICE}")
file(WRITE "${CMAKE_BINARY_DIR}/LICENSE-yyjson" "${NOTICE}\n")
install(FILES LICENSE "${CMAKE_BINARY_DIR}/LICENSE-yyjson" DESTINATION ${NATIVE}/library)
