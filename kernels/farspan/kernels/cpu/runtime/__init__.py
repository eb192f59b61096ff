"""What the CPU kernels run on: the compiler, the instruction sets, the thread pool and memory."""
