# Enables the CUDA language where a working nvcc exists, which leaves CMAKE_CUDA_COMPILER true.
# CUDACXX names a compiler; otherwise the build requirements' nvcc comes before one on PATH.

set(JAX_OPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO for where possible")

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for Ampere and Hopper, and PTX that newer cards compile on first use. Only 90a has
  # Hopper's warpgroup products.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90a-real 90-virtual)
endif()

if(JAX_OPS_CUDA)
  python_package_dir(nvidia.cu13 CUDA_WHEELS)
  if(NOT DEFINED ENV{CUDACXX} AND EXISTS "${CUDA_WHEELS}/bin/nvcc")
    set(ENV{CUDACXX} "${CUDA_WHEELS}/bin/nvcc")
    # nvcc looks in lib64, but the wheels keep their libraries in lib.
    set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} \"-L${CUDA_WHEELS}/lib\"")
  endif()
  include(CheckLanguage)
  check_language(CUDA)
endif()

if(CMAKE_CUDA_COMPILER)
  enable_language(CUDA)
elseif(JAX_OPS_CUDA STREQUAL "AUTO")
  message(WARNING "No working nvcc was found: building jax_ops for the CPU only.")
elseif(JAX_OPS_CUDA)
  message(FATAL_ERROR "JAX_OPS_CUDA is ON, but no working nvcc was found. Set CUDACXX to one.")
endif()
