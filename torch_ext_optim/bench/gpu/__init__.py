"""Everything that needs a GPU, in one command: `python -m torch_ext_optim.bench.gpu`."""
