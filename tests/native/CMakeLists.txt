# Test-only extensions under AddressSanitizer and UBSan: the CPU kernels at AVX-512's width (on any processor), and the
# CUDA kernels' own source on the host.
set(SANITIZE -fsanitize=address,undefined -fno-sanitize-recover=all)

add_cpu_extension(_cpu_sanitized -DPYCCR_LANES=16)

set_source_files_properties(${CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
add_extension(_cuda_on_host cuda_bindings ${CUDA_SOURCES})
target_include_directories(_cuda_on_host PRIVATE cuda_on_host)
target_compile_options(_cuda_on_host PRIVATE -Wno-unknown-pragmas)

foreach(name _cpu_sanitized _cuda_on_host)
  target_compile_options(${name} PRIVATE -O1)
  target_link_options(${name} PRIVATE ${SANITIZE})
endforeach()
set_source_files_properties(${CPU_SOURCES} ${CUDA_SOURCES} PROPERTIES COMPILE_OPTIONS "${SANITIZE}")
