set(CKPY_RUNTIME_SOURCE "${CKPY_TEMPLATES}/runtime/emulator.cpp")

function(ckpy_add_kernels target)
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS
                              "-fno-math-errno;-fno-strict-aliasing;-fno-exceptions;-Wno-uninitialized")
  target_sources(${target} PRIVATE ${ARGN} "${CKPY_TEMPLATES}/emulator/emulator.cpp")
endfunction()
