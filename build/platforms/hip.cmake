if(NOT CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  message(FATAL_ERROR "${CKPY_TARGET_NAME} needs -DCMAKE_CXX_COMPILER=hipcc or amdclang++")
endif()
set(CKPY_RUNTIME_SOURCE "${CKPY_TEMPLATES}/runtime/gpu.cpp")

list(TRANSFORM CKPY_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE offload_flags)
get_filename_component(compiler_folder "${CMAKE_CXX_COMPILER}" DIRECTORY)
find_library(CKPY_HIP_RUNTIME amdhip64 HINTS "${compiler_folder}/../lib" "$ENV{ROCM_PATH}/lib"
             /opt/rocm/lib REQUIRED)

function(ckpy_add_kernels target)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS
                              "-xhip;-O3;${offload_flags};${CKPY_DEVICE_FLAGS}")
  target_sources(${target} PRIVATE ${ARGN})
  target_link_libraries(${target} PRIVATE "${CKPY_HIP_RUNTIME}")
endfunction()

# hipcc takes every file for HIP, and would ask the machine for its GPU if none were named.
if(CMAKE_CXX_COMPILER MATCHES "hipcc")
  add_compile_options(${offload_flags})
  add_link_options(${offload_flags})
endif()
