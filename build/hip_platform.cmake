# With nvcc on PATH, hipcc would choose the NVIDIA platform. Include this before project().
if(CMAKE_CXX_COMPILER MATCHES "hipcc" OR "$ENV{CXX}" MATCHES "hipcc")
  set(ENV{HIP_PLATFORM} amd)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CMAKE_COMMAND}" -E env HIP_PLATFORM=amd)
  set(CMAKE_CXX_LINKER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
