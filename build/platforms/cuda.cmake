# nvcc runs as a custom command: enabling CMake's CUDA language would add seconds to every first
# call, and does not know the layout of NVIDIA's wheels.
set(CKPY_RUNTIME_SOURCE "${CKPY_TEMPLATES}/runtime/gpu.cpp")

find_program(CKPY_NVCC nvcc HINTS "$ENV{CUDA_HOME}/bin" PATHS /usr/local/cuda/bin REQUIRED)
execute_process(COMMAND "${CKPY_NVCC}" --dryrun -x cu -c none ERROR_VARIABLE nvcc_steps OUTPUT_QUIET)
string(REGEX MATCH " TOP=([^\n]*)" toolkit "${nvcc_steps}")
set(toolkit "${CMAKE_MATCH_1}")
find_library(CKPY_CUDA_RUNTIME cudart_static HINTS "${toolkit}/lib64" "${toolkit}/lib"
             "${toolkit}/targets/${CMAKE_SYSTEM_PROCESSOR}-linux/lib" REQUIRED)

set(nvcc_flags -x cu -std=c++17 -O3 -ccbin "${CMAKE_CXX_COMPILER}" -diag-suppress 177
               -Xcompiler=-fPIC,-fvisibility=hidden,-O1 "-I${CKPY_TEMPLATES}"
               "-I${CKPY_TEMPLATES}/include" ${CKPY_DEVICE_FLAGS})
list(TRANSFORM CKPY_DEFINITIONS PREPEND -D OUTPUT_VARIABLE definitions)
foreach(architecture IN LISTS CKPY_ARCHITECTURES)
  string(REPLACE sm_ compute_ virtual ${architecture})
  list(APPEND nvcc_flags -gencode=arch=${virtual},code=${architecture})
endforeach()

function(ckpy_add_kernels target)
  foreach(source IN LISTS ARGN)
    get_filename_component(name "${source}" NAME_WE)
    set(object "${target}_${name}.o")
    add_custom_command(
      OUTPUT ${object}
      COMMAND "${CKPY_NVCC}" ${nvcc_flags} ${definitions} -MD -MF ${object}.d -c "${source}"
              -o ${object}
      DEPENDS "${source}"
      DEPFILE ${object}.d
      COMMENT "Building CUDA object ${object}"
      VERBATIM)
    target_sources(${target} PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${object}")
  endforeach()
  target_link_libraries(${target} PRIVATE "${CKPY_CUDA_RUNTIME}" ${CMAKE_DL_LIBS} rt pthread)
endfunction()
