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

find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS executor/native/src/*.cc)
nanobind_add_module(_core NOMINSIZE ${SOURCES})
target_compile_features(_core PRIVATE cxx_std_17)
target_include_directories(_core PRIVATE executor/native/src)
target_include_directories(_core SYSTEM PRIVATE "${JAXLIB_DIR}/include")
# No fused multiply-add outside the dense ops, so that a float and a vector of any width are updated alike.
target_compile_options(_core PRIVATE -Wall -fno-math-errno -fno-trapping-math -ffp-contract=off)
set(FUSED layer attention lane recurrent)
list(TRANSFORM FUSED REPLACE "(.+)" "executor/native/src/kernels/\\1_kernels.cc")
set_source_files_properties(${FUSED} PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
install(TARGETS _core LIBRARY DESTINATION slotgraph/executor/native)
