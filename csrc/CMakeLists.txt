# The parts that need no torch. npu_strategy._build builds the others, on first use.
cmake_minimum_required(VERSION 3.20)
project(npu_strategy CXX)

set(NPU_PACKAGE_DIR "${CMAKE_BINARY_DIR}/package" CACHE PATH "Where the libraries are written")
option(NPU_PYTHON "Build the Python module" ON)
option(NPU_STRESS "Build npu_stress, from the tests" OFF)
set(NPU_SANITIZE "" CACHE STRING "Build everything with this -fsanitize")

# Most of a file's compile time is the standard library's headers, so each library is compiled as one
# unit. Names in anonymous namespaces must therefore differ between the files of a library.
option(CMAKE_UNITY_BUILD "Compile each library as one unit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra)
# With RPATH in place of RUNPATH the loader also searches the interpreter's own path. We are loaded
# before torch, which under conda needs the environment's libstdc++ and not the system's.
add_link_options(-Wl,--disable-new-dtags)
include_directories("${CMAKE_CURRENT_SOURCE_DIR}")
find_package(Threads REQUIRED)
link_libraries(Threads::Threads ${CMAKE_DL_LIBS})
if(NPU_SANITIZE)
  # Unoptimised, because the build takes far longer than the run.
  add_compile_options(-g1 -fsanitize=${NPU_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${NPU_SANITIZE})
endif()

# The simulator, and beside it an empty library under each of CANN's file names.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${NPU_PACKAGE_DIR}/_lib/sim")
file(GLOB_RECURSE sim_sources CONFIGURE_DEPENDS sim/cann/*.cpp)
list(FILTER sim_sources EXCLUDE REGEX "shim.cpp$")
add_library(npusim SHARED ${sim_sources})
foreach(name acl_op_compiler acl_rt acl_tdt_channel ascend_hal ascendcl ge_runner graph hccl opapi
             runtime)
  add_library(${name} SHARED sim/cann/shim.cpp)
  target_link_libraries(${name} PRIVATE "-Wl,--no-as-needed" npusim)
endforeach()

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${NPU_PACKAGE_DIR}/_lib")
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS cann/*.cpp core/*.cpp)
add_library(npucore SHARED ${core_sources})

if(NPU_STRESS)
  add_executable(npu_stress ../tests/stress.cpp)
  target_link_libraries(npu_stress PRIVATE npucore npusim)
  set_target_properties(npu_stress PROPERTIES
    INSTALL_RPATH "${NPU_PACKAGE_DIR}/_lib;${NPU_PACKAGE_DIR}/_lib/sim")
endif()

if(NPU_PYTHON)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${NPU_PACKAGE_DIR}")
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB python_sources CONFIGURE_DEPENDS python/*.cpp)
  pybind11_add_module(_C NO_EXTRAS ${python_sources})
  target_link_libraries(_C PRIVATE npucore)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "$ORIGIN/_lib")
endif()
