// Each of CANN's file names is an empty library that depends on the simulator, in which the loader
// and dlsym then find every function.
