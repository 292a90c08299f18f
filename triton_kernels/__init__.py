"""The Triton kernels. Internal: they install as `torch_ext_optim.triton_kernels` and import only Triton."""
