// Gives the shared bindings the entry point that Python expects from this extension's file name.
extern "C" void* PyInit_pyccr_kernels();

extern "C" __attribute__((visibility("default"))) void* PYCCR_INIT() { return PyInit_pyccr_kernels(); }
