load("//tools:rules.bzl", "lacuna_folder")

lacuna_folder(
    name = "ops",
    cuda_deps = ["@lacuna_env//:cute"],
    kernel_copts = [
        "-fopenmp-simd",
        "-fwrapv",  # Whole numbers wrap round when they overflow, as they do on the GPU.
    ],
    layers = [
        "engine",
        "observers",
        "tensor",
    ],
    rooms = {
        "": [],
        "fuse": [],
    },
    users = [
        "inspect",
        "io",
        "nn",
        "sparse",
    ],
    deps = ["@lacuna_env//:highway"],
)
