"""A pretend GPU, on which the `cuda` tests run without a card: `make test-pretend-gpu`.

The arithmetic is the CPU's. Tensors say that they are on `cuda:0` and keep CUDA's rules, so each GPU
branch runs, and a tensor on the wrong device or a wait inside a CUDA graph fails as it would there.
It shows nothing about speed, the order of streams, device memory, or CUDA's own libraries.
"""
