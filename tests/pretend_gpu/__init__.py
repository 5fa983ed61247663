"""Two pretend GPUs, on which the GPU tests run without a card: `make test-pretend-gpu`.

The arithmetic is the CPU's, with products rounded as tensor cores round them. Tensors say that they are on
`cuda:0` or `cuda:1` and keep CUDA's rules, so each GPU branch runs. These fail as they could on a card: a
tensor on the wrong device, a wait inside a CUDA graph, a race between streams, and too many bytes.
It shows nothing about speed, NCCL, or CUDA's own libraries.
"""
